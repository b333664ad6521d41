#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "formats/scalars.h"
#include "formats/shapes.h"

namespace nybble {
namespace {

constexpr int64_t kRecentBytes = 256 << 20;
constexpr size_t kRecentEntries = 64;

int64_t tiles_along(int64_t size, int64_t tile) {
  return tile == kWholeAxis ? 1 : ceil_div(size, tile);
}

int64_t tile_of(int64_t index, int64_t tile) { return tile == kWholeAxis ? 0 : index / tile; }

// Rows of one matrix of the stack.
struct Range {
  int64_t matrix = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// Gathers columns of `from` [width, height] into rows.
template <class Word>
void transpose(const Tensor& from, int64_t height, const Range& range, const Tensor& to) {
  const int64_t width = to.shape[1] / static_cast<int64_t>(sizeof(Word));
  const Word* source = from.as<Word>() + range.first;
  Word* target = to.as<Word>();
  for (int64_t column = 0; column < width; ++column, source += height) {
    for (int64_t row = 0; row < range.count; ++row) target[row * width + column] = source[row];
  }
}

class RangeReader {
 public:
  RangeReader(const StoredMatrix& stored, const Range& range, RecentMatrices& recent)
      : stored_(stored),
        range_(range),
        recent_(recent),
        stack_row_(range.matrix * stored.matrix.rows + range.first),
        rows_(Rows::empty(stored.scheme.encoding(), range.count, stored.matrix.columns)) {}

  Rows read() && {
    read_codes();
    check_codes(rows_, stored_.codes->name);
    if (!stored_.tensor_scales.empty()) {
      const float scale = stored_.tensor_scales[range_.matrix % stored_.tensor_scales.size()];
      std::fill_n(rows_.row_scales.as<float>(), range_.count, scale);
    }
    if (stored_.scales != nullptr) {
      read_scales();
      check_scales(rows_, stored_.scales->name);
    }
    if (stored_.zero_points != nullptr) read_zero_points();
    return std::move(rows_);
  }

 private:
  // Rows of a row-major tensor, `row_bytes` each.
  static Tensor rows_of(const StoredTensor& tensor, int64_t first, int64_t count,
                        int64_t row_bytes) {
    const int64_t width = row_bytes / tensor.element_bytes();
    return view_of(tensor.elements(first * width, count * width), 0, DType::u8, {count, row_bytes});
  }

  Tensor whole_matrix(const StoredTensor& tensor) const {
    const int64_t count = element_count(tensor.shape) / stored_.matrix.matrices;
    return recent_.elements(tensor, range_.matrix * count, count);
  }

  void read_codes() {
    const StoredTensor& codes = *stored_.codes;
    switch (stored_.packing) {
      case Packing::rows:
        rows_.codes = rows_of(codes, stack_row_, range_.count, rows_.row_bytes());
        return;
      case Packing::offset_rows:
        return read_offset_rows();
      case Packing::row_pairs:
        return read_row_pairs();
      case Packing::transposed:
        const int64_t size = codes.element_bytes();
        auto* gather = size == 1 ? transpose<uint8_t> : transpose<uint16_t>;
        if (size == 4) gather = transpose<uint32_t>;
        gather(whole_matrix(codes), stored_.matrix.rows, range_, rows_.codes);
    }
  }

  void read_offset_rows() {
    const int64_t bytes = rows_.row_bytes();
    const int64_t stride = round_up(bytes, 4);
    const Tensor words = rows_of(*stored_.codes, stack_row_, range_.count, stride);
    const bool nibbles = rows_.encoding.element == Element::int4;
    const uint8_t sign_bits = nibbles ? 0x88 : 0x80;
    for (int64_t row = 0; row < range_.count; ++row) {
      const uint8_t* from = words.as<uint8_t>() + row * stride;
      uint8_t* to = rows_.codes.as<uint8_t>() + row * bytes;
#pragma omp simd
      for (int64_t i = 0; i < bytes; ++i) to[i] = from[i] ^ sign_bits;
      if (nibbles && rows_.columns % 2 != 0) to[bytes - 1] &= 0xF;
    }
  }

  void read_row_pairs() {
    const int64_t first_pair = stack_row_ / 2;
    const int64_t count = ceil_div(stack_row_ + range_.count, 2) - first_pair;
    const Tensor pairs = rows_of(*stored_.codes, first_pair, count, rows_.columns);
    const int64_t bytes = rows_.row_bytes();
    for (int64_t row = 0; row < range_.count; ++row) {
      const uint8_t* from =
          pairs.as<uint8_t>() + ((stack_row_ + row) / 2 - first_pair) * rows_.columns;
      const int64_t shift = (stack_row_ + row) % 2 * 4;
      uint8_t* to = rows_.codes.as<uint8_t>() + row * bytes;
      for (int64_t i = 0; i < bytes; ++i) {
        to[i] = (from[2 * i] >> shift & 0xF) | (from[2 * i + 1] >> shift & 0xF) << 4;
      }
    }
  }

  void read_scales() {
    const StoredTensor& scales = *stored_.scales;
    const Scheme& scheme = stored_.scheme;
    const Encoding& encoding = rows_.encoding;
    const bool transposed = stored_.packing == Packing::transposed;
    const bool as_bytes = encoding.scale == ScaleType::e4m3 || encoding.scale == ScaleType::e8m0;
    if (as_bytes && !transposed && scheme.tile_columns == encoding.group) {
      rows_.scales = rows_of(scales, stack_row_, range_.count, rows_.groups());
      return;
    }

    const int64_t height = stored_.scale_rows();
    const int64_t width = stored_.scale_columns();
    const int64_t first = transposed ? 0 : tile_of(range_.first, scheme.tile_rows);
    const int64_t last = tile_of(range_.first + range_.count - 1, scheme.tile_rows);
    const Tensor grid = transposed ? whole_matrix(scales)
                                   : scales.elements((range_.matrix * height + first) * width,
                                                     (last - first + 1) * width);
    const std::optional<DType> dtype = scales.float_dtype();
    const Tensor& to = encoding.group == 0 ? rows_.row_scales : rows_.scales;
    const int64_t groups = std::max<int64_t>(rows_.groups(), 1);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t x = tile_of(group * encoding.group, scheme.tile_columns);
      for (int64_t row = 0; row < range_.count; ++row) {
        const int64_t y = tile_of(range_.first + row, scheme.tile_rows) - first;
        const int64_t index = transposed ? x * height + y : y * width + x;
        if (as_bytes) {
          to.as<uint8_t>()[row * groups + group] = grid.as<uint8_t>()[index];
        } else {
          to.as<float>()[row * groups + group] =
              dtype ? load_float(grid.data, *dtype, index) : decode_e8m0(grid.as<uint8_t>()[index]);
        }
      }
    }
  }

  void read_zero_points() {
    const int bits = bits_per_code(rows_.encoding.element);
    const int64_t per_word = 32 / bits;
    const int64_t width = stored_.scale_columns();
    const int64_t first = range_.first / per_word;
    const int64_t words_per_matrix = ceil_div(stored_.matrix.rows, per_word);
    const Tensor words =
        rows_of(*stored_.zero_points, range_.matrix * words_per_matrix + first,
                ceil_div(range_.first + range_.count, per_word) - first, width * 4);
    auto* to = rows_.zero_points.as<int8_t>();
    for (int64_t row = range_.first; row < range_.first + range_.count; ++row) {
      for (int64_t group = 0; group < rows_.groups(); ++group) {
        const int64_t x = tile_of(group * rows_.encoding.group, stored_.scheme.tile_columns);
        const uint32_t word = words.as<uint32_t>()[(row / per_word - first) * width + x];
        const uint32_t code = word >> (row % per_word * bits) & ((1U << bits) - 1);
        *to++ = static_cast<int8_t>(code - (1U << (bits - 1)));
      }
    }
  }

  const StoredMatrix& stored_;
  Range range_;
  RecentMatrices& recent_;
  int64_t stack_row_;
  Rows rows_;
};

}  // namespace

int64_t StoredMatrix::scale_rows() const { return tiles_along(matrix.rows, scheme.tile_rows); }

int64_t StoredMatrix::scale_columns() const {
  return tiles_along(matrix.columns, scheme.tile_columns);
}

Tensor RecentMatrices::elements(const StoredTensor& tensor, int64_t first, int64_t count) {
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.tensor == &tensor && entry.first == first &&
        entry.data.bytes() == count * tensor.element_bytes())
      return entry.data;
  }
  entries_.push_back({&tensor, first, tensor.elements(first, count)});
  bytes_ += entries_.back().data.bytes();
  // The last two may be one matrix's codes and scales.
  while (entries_.size() > 2 && (bytes_ > kRecentBytes || entries_.size() > kRecentEntries)) {
    bytes_ -= entries_.front().data.bytes();
    entries_.pop_front();
  }
  return entries_.back().data;
}

Rows read_rows(const StoredMatrix& stored, int64_t first_row, int64_t count,
               RecentMatrices& recent) {
  const MatrixRef& matrix = stored.matrix;
  require(first_row >= 0 && count >= 0 && first_row + count <= matrix.matrices * matrix.rows,
          "{}: cannot read {} rows from row {}", matrix.name, count, first_row);
  Rows result;
  int64_t done = 0;
  while (done < count) {
    const int64_t row = (first_row + done) % matrix.rows;
    const Range range{(first_row + done) / matrix.rows, row,
                      std::min(count - done, matrix.rows - row)};
    Rows rows = RangeReader(stored, range, recent).read();
    if (range.count == count) return rows;
    if (done == 0) result = Rows::empty(rows.encoding, count, matrix.columns);
    copy_rows(rows, 0, range.count, result, done);
    done += range.count;
  }
  return result;
}

}  // namespace nybble
