#include "graph/weights.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/log.h"

namespace nybble {
namespace {

// bf16 holds a quantized value to within the rounding of the activations; fp16 and fp32 values need
// all of fp32 to share a type with the rest.
Format widened_format(const Weight& part, Format so_far) {
  const Element element = part.encoding.element;
  return element == Element::f32 || element == Element::f16 ? Format::fp32 : so_far;
}

void set_format(Weight& weight, Format format) {
  weight.format = format;
  weight.encoding = encoding_of(format);
}

void warn_of_widening(const Weight& a, const Weight& b, Format format) {
  warn(text("{} is {} but {} is {}; they run as one weight, so it is widened to {}", a.name,
            to_string(a.encoding), b.name, to_string(b.encoding), to_string(format)));
}

// The same values as one matrix of a width that divides theirs.
Weight in_rows_of(Weight weight, int64_t width) {
  for (const WeightSlice& slice : std::exchange(weight.slices, {})) {
    for (int64_t row = 0; row < slice.rows; ++row) {
      for (int64_t column = 0; column < weight.columns; column += width) {
        weight.slices.push_back({.matrix = slice.matrix,
                                 .first_row = slice.first_row + row * slice.row_step,
                                 .rows = 1,
                                 .first_column = slice.first_column + column});
      }
    }
  }
  weight.matrices = 1;
  weight.rows = std::ssize(weight.slices);
  weight.columns = width;
  return weight;
}

}  // namespace

Weight stored_weight(const WeightSource& source, const MatrixRef& matrix,
                     std::optional<Format> quantize) {
  Weight weight = whole_weight(source, matrix);
  if (quantize && !is_quantized(weight.encoding)) {
    set_format(weight, *quantize);
    weight.search_scales = true;
  }
  return weight;
}

Weight select_rows(const Weight& stored, int64_t first_row, int64_t rows, int64_t row_step) {
  require(stored.slices.size() == 1 && stored.slices[0].row_step == 1,
          "{}: rows can be selected only from a stored weight", stored.name);
  require(
      first_row >= 0 && rows > 0 && row_step > 0 && first_row + (rows - 1) * row_step < stored.rows,
      "{}: cannot take {} rows from row {} on, in steps of {}, out of {}", stored.name, rows,
      first_row, row_step, stored.rows);
  Weight result = stored;
  result.rows = rows;
  result.slices.assign(stored.matrices, stored.slices[0]);
  for (int64_t matrix = 0; matrix < stored.matrices; ++matrix) {
    WeightSlice& slice = result.slices[matrix];
    slice.first_row += matrix * stored.rows + first_row;
    slice.rows = rows;
    slice.row_step = row_step;
  }
  return result;
}

Weight select_head_rows(const Weight& stored, int64_t heads, int64_t first_row, int64_t rows) {
  Weight stack = stored;
  stack.matrices *= heads;
  stack.rows /= heads;
  return select_rows(stack, first_row, rows);
}

Weight flatten_stack(Weight stack) {
  stack.rows *= std::exchange(stack.matrices, 1);
  return stack;
}

int64_t length(const Runs& runs) {
  return std::accumulate(runs.begin(), runs.end(), int64_t{0},
                         [](int64_t sum, const Run& run) { return sum + run.count; });
}

Weight select_matrices(Weight stack, Run matrices) {
  const int64_t rows = stack.rows;
  stack = select_row_runs(flatten_stack(std::move(stack)), {matrices.scaled(rows)});
  stack.matrices = matrices.count;
  stack.rows = rows;
  return stack;
}

Weight select_row_runs(Weight weight, const Runs& rows) {
  const std::vector<WeightSlice> slices = std::exchange(weight.slices, {});
  auto slice = slices.begin();
  int64_t slice_start = 0;  // Rows count through the stack.
  for (int64_t matrix = 0; matrix < weight.matrices; ++matrix) {
    for (const Run& in_matrix : rows) {
      const Run run = in_matrix.scaled(1, matrix * weight.rows);
      for (int64_t row = run.first; row < run.end();) {
        for (; slice_start + slice->rows <= row; ++slice) slice_start += slice->rows;
        WeightSlice& part = weight.slices.emplace_back(*slice);
        part.first_row += (row - slice_start) * part.row_step;
        part.rows = std::min(run.end(), slice_start + slice->rows) - row;
        row += part.rows;
      }
    }
  }
  weight.rows = length(rows);
  return weight;
}

Weight select_columns(Weight weight, Run columns) {
  for (WeightSlice& slice : weight.slices) slice.first_column += columns.first;
  weight.columns = columns.count;
  return weight;
}

Weight select_values(Weight weight, const Runs& runs, int64_t period) {
  const int64_t total = weight.matrices * weight.rows * weight.columns;
  if (period == 0) period = total;
  if (period == weight.columns && runs.size() == 1) return select_columns(weight, runs[0]);

  // Otherwise it is seen as rows that are so short that the runs take them whole.
  int64_t width = std::gcd(period, weight.columns);
  for (const Run& run : runs) width = std::gcd(width, std::gcd(run.first, run.count));
  if (width < weight.columns) weight = in_rows_of(std::move(weight), width);
  weight.matrices = total / period;
  weight.rows = period / width;
  Runs rows;
  for (const Run& run : runs) rows.push_back({run.first / width, run.count / width});
  return select_row_runs(std::move(weight), rows);
}

Weight stack_weights(std::string name, std::span<const Weight> parts) {
  require(!parts.empty(), "{}: expected at least one matrix to stack", name);
  const Weight& first = parts.front();
  Weight stack{.name = std::move(name),
               .matrices = 0,
               .rows = first.rows,
               .columns = first.columns,
               .format = first.format,
               .encoding = first.encoding,
               .search_scales = first.search_scales};
  Format widened = Format::bf16;
  for (const Weight& part : parts) {
    require(part.rows == first.rows && part.columns == first.columns,
            "{}: expected shape [{}, {}] like {}, found [{}, {}]", part.name, first.rows,
            first.columns, first.name, part.rows, part.columns);
    stack.matrices += part.matrices;
    stack.slices.insert(stack.slices.end(), part.slices.begin(), part.slices.end());
    widened = widened_format(part, widened);
  }
  const auto odd = std::ranges::find_if(
      parts, [&](const Weight& part) { return part.encoding != first.encoding; });
  if (odd != parts.end()) {
    warn_of_widening(first, *odd, widened);
    set_format(stack, widened);
  }
  return stack;
}

Weight join_rows(std::span<const Weight* const> parts) {
  const Weight& first = *parts.front();
  Weight joined{.rows = 0,
                .columns = first.columns,
                .format = first.format,
                .encoding = first.encoding,
                .search_scales = first.search_scales};
  for (const Weight* part : parts) {
    joined.name = joint_name(joined.name, part->name);
    joined.rows += part->rows;
    joined.slices.insert(joined.slices.end(), part->slices.begin(), part->slices.end());
  }
  return joined;
}

// A weight can be joined only along rows, so the vectors are cut into rows of a common width.
Weight join_vectors(std::span<const Weight* const> parts) {
  Weight joined{.rows = 0, .columns = 0};
  set_format(joined, Format::fp32);
  for (const Weight* part : parts) joined.columns = std::gcd(joined.columns, part->columns);
  for (const Weight* part : parts) {
    joined.name = joint_name(joined.name, part->name);
    const Weight rows = in_rows_of(*part, joined.columns);
    joined.rows += rows.rows;
    joined.slices.insert(joined.slices.end(), rows.slices.begin(), rows.slices.end());
  }
  return joined;
}

void unify_encodings(Weight& a, Weight& b) {
  if (a.encoding == b.encoding) return;
  const Format widened = widened_format(a, widened_format(b, Format::bf16));
  warn_of_widening(a, b, widened);
  set_format(a, widened);
  set_format(b, widened);
}

std::string joint_name(std::string_view a, std::string_view b) {
  if (a.empty()) return std::string(b);
  const auto* const a_end = std::ranges::mismatch(a, b).in1;
  const size_t head = a.substr(0, a_end - a.begin()).rfind('.') + 1;  // 0 without a dot.
  const std::string_view tail = b.substr(std::min(b.rfind('.'), b.size()));
  const size_t shared_tail = a.ends_with(tail) && b.size() - tail.size() > head ? tail.size() : 0;
  return text("{}+{}", a.substr(0, a.size() - shared_tail), b.substr(head));
}

}  // namespace nybble
