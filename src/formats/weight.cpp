#include "formats/weight.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "formats/descriptor.h"
#include "formats/maxima.h"
#include "formats/row_encoder.h"

namespace nybble {
namespace {

void check_slice(const Weight& weight, const WeightSlice& slice) {
  const MatrixRef& matrix = slice.matrix;
  const int64_t last_row = slice.first_row + (slice.rows - 1) * slice.row_step;
  require(slice.first_row >= 0 && slice.row_step > 0 && last_row < matrix.matrices * matrix.rows,
          "{}: expected rows below {}, found a slice from {} to {}", matrix.name,
          matrix.matrices * matrix.rows, slice.first_row, last_row);
  require(slice.first_column >= 0 && slice.first_column + weight.columns <= matrix.columns,
          "{}: expected at most {} columns, found a slice of {} from column {}", matrix.name,
          matrix.columns, weight.columns, slice.first_column);
  require(slice.first_column % std::max(weight.encoding.group, 1) == 0,
          "{}: expected a slice that starts at a multiple of {} columns, found {}", matrix.name,
          weight.encoding.group, slice.first_column);
}

// Whether `wanted` is `held`, or differs only in cutting its groups into equal parts.
bool refines(const Encoding& wanted, Encoding held) {
  if (held.scale == ScaleType::f32 && wanted.group > 0 && held.group % wanted.group == 0) {
    held.group = wanted.group;
  }
  return wanted == held;
}

// The same values, with each scale and zero point repeated for the parts of its group.
Rows with_groups_of(const Rows& rows, int32_t group) {
  Rows finer = rows;
  finer.encoding.group = group;
  const int64_t parts = rows.encoding.group / group;
  const auto repeat = [&]<class T>(T /*type*/, const Tensor& from) {
    Tensor to = Tensor::empty(from.dtype, {rows.rows, finer.groups()});
    for (int64_t row = 0; row < rows.rows; ++row) {
      for (int64_t i = 0; i < to.shape[1]; ++i) {
        to.as<T>()[row * to.shape[1] + i] = from.as<T>()[row * from.shape[1] + i / parts];
      }
    }
    return to;
  };
  finer.scales = repeat(float{}, rows.scales);
  if (rows.encoding.zero_points) finer.zero_points = repeat(int8_t{}, rows.zero_points);
  return finer;
}

}  // namespace

Weight whole_weight(const WeightSource& source, const MatrixRef& matrix) {
  return {.name = matrix.name,
          .matrices = matrix.matrices,
          .rows = matrix.rows,
          .columns = matrix.columns,
          .format = source.format(matrix),
          .encoding = source.encoding(matrix),
          .slices = {{.matrix = matrix, .rows = matrix.matrices * matrix.rows}}};
}

struct WeightReader::State {
  std::shared_ptr<const WeightSource> source;
  std::mutex mutex;
  std::map<std::pair<std::string, int64_t>, Maxima> maxima;

  Maxima& maxima_of(const MatrixRef& matrix, int64_t index) {
    const std::scoped_lock lock(mutex);
    return maxima.try_emplace({matrix.name, index}, *source, matrix, index).first->second;
  }

  // Converts the stored rows that `part` selects, at their full width.
  Rows convert(const Weight& weight, const WeightSlice& part, const Rows& stored) {
    const MatrixRef& matrix = part.matrix;
    require(refines(weight.encoding, encoding_of(weight.format)), "{}: cannot convert {} to {}",
            matrix.name, to_string(stored.encoding), to_string(weight.encoding));
    const ScaleScope scope = describe(weight.format).scope;
    RowEncoder encoder({weight.format, dtype_of(stored.encoding.element), weight.search_scales},
                       stored.columns);
    std::vector<float> values(stored.columns);
    Rows result = Rows::empty(encoding_of(weight.format), part.rows, stored.columns);
    Maxima* shared = nullptr;
    int64_t shared_index = -1;
    for (int64_t i = 0; i < part.rows; ++i) {
      const auto [index, row] = std::div(part.first_row + i * part.row_step, matrix.rows);
      if (scope != ScaleScope::block && std::exchange(shared_index, index) != index) {
        shared = &maxima_of(matrix, index);
      }
      const float whole = scope == ScaleScope::tensor ? shared->of_matrix() : 0;
      std::span<const float> amax;
      if (scope == ScaleScope::tensor) amax = {&whole, 1};
      if (scope == ScaleScope::tile) amax = shared->of_tiles(row);
      decode_row(stored, i * part.row_step, values.data());
      require(encoder.encode(values, amax, result, i),
              "{}: expected finite values to quantize, found NaN or infinity", matrix.name);
    }
    return result;
  }

  Rows read_part(const Weight& weight, const WeightSlice& part) {
    int64_t step = part.row_step;
    Rows rows = source->read(part.matrix, part.first_row, (part.rows - 1) * step + 1);
    if (!refines(weight.encoding, rows.encoding)) {
      rows = convert(weight, part, rows);
      step = 1;
    }
    if (rows.encoding != weight.encoding) rows = with_groups_of(rows, weight.encoding.group);
    if (step == 1 && rows.columns == weight.columns) return rows;
    Rows result = Rows::empty(weight.encoding, part.rows, weight.columns);
    for (int64_t i = 0; i < part.rows; ++i) {
      copy_columns(rows, i * step, part.first_column, result, i);
    }
    return result;
  }
};

WeightReader::WeightReader(std::shared_ptr<const WeightSource> source)
    : state_(std::make_unique<State>()) {
  state_->source = std::move(source);
}

WeightReader::~WeightReader() = default;

Rows WeightReader::read(const Weight& weight, int64_t first_row, int64_t count) const {
  require(first_row >= 0 && count >= 0, "{}: cannot read {} rows from row {}", weight.name, count,
          first_row);
  if (count == 0) return Rows::empty(weight.encoding, 0, weight.columns);
  Rows result;
  int64_t skip = first_row;
  int64_t done = 0;
  for (const WeightSlice& slice : weight.slices) {
    if (skip >= slice.rows) {
      skip -= slice.rows;
      continue;
    }
    check_slice(weight, slice);
    WeightSlice part = slice;
    part.first_row += skip * slice.row_step;
    part.rows = std::min(slice.rows - skip, count - done);
    Rows rows = state_->read_part(weight, part);
    if (part.rows == count) return rows;
    if (done == 0) result = Rows::empty(weight.encoding, count, weight.columns);
    copy_rows(rows, 0, part.rows, result, done);
    done += part.rows;
    if (done == count) return result;
    skip = 0;
  }
  fail("{}: its slices end before row {}", weight.name, first_row + count - 1);
}

}  // namespace nybble
