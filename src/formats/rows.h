#pragma once

#include <cstdint>
#include <string_view>

#include "formats/encoding.h"
#include "nybble/tensor.h"

namespace nybble {

// Some rows of a matrix, in host memory. Every tensor is contiguous, and may be a view of a mapped
// file. No scale is NaN, infinite or (for e4m3 scales) negative.
struct Rows {
  Encoding encoding;
  int64_t rows = 0;
  int64_t columns = 0;
  Tensor codes;   // u8 [rows, row_bytes()]. The even column is the low nibble; integers are signed.
  Tensor scales;  // [rows, groups()]: u8 for e4m3 and e8m0, else f32. Unset without groups.
  Tensor zero_points;  // i8 [rows, groups()], if the encoding has them.
  Tensor row_scales;   // f32 [rows], always.

  int64_t row_bytes() const { return (columns * bits_per_code(encoding.element) + 7) / 8; }
  int64_t groups() const {
    return encoding.group == 0 ? 0 : (columns + encoding.group - 1) / encoding.group;
  }

  // All bytes zero, so every value is zero.
  static Rows zeros(const Encoding& encoding, int64_t rows, int64_t columns);
  // Row scales are 1, and the rest is for the caller to fill.
  static Rows empty(const Encoding& encoding, int64_t rows, int64_t columns);
};

// Writes the `columns` values of one row.
void decode_row(const Rows& rows, int64_t row, float* values);

// Both sides have the same encoding and width.
void copy_rows(const Rows& from, int64_t from_row, int64_t count, Rows& to, int64_t to_row);
// Copies as many columns as `to` has. `first_column` starts a group and a byte.
void copy_columns(const Rows& from, int64_t from_row, int64_t first_column, Rows& to,
                  int64_t to_row);

// Each throws an error that names the tensor, for NaN and infinity and for a negative e4m3 scale.
void check_codes(const Rows& rows, std::string_view name);
void check_scales(const Rows& rows, std::string_view name);

}  // namespace nybble
