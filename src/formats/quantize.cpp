#include "formats/quantize.h"

#include <algorithm>
#include <cmath>

#include "formats/block_codec.h"
#include "formats/shapes.h"

namespace nybble {

Rows to_rows(const Tensor& x, int64_t first_row, int64_t count) {
  const int64_t columns = as_matrices({}, x.shape).columns;
  Rows rows = Rows::empty(encoding_of(format_of(x.dtype)), count, 0);
  rows.columns = columns;
  rows.codes = view_of(x, first_row * columns, DType::u8, {count, rows.row_bytes()});
  return rows;
}

void fake_quantize_row(Format format, std::span<float> row, float amax) {
  if (amax == 0) {
    for (const float x : row) amax = std::max(amax, std::abs(x));
  }
  const auto columns = std::ssize(row);
  const int64_t group = encoding_of(format).group;
  const int64_t block = group == 0 ? columns : group;
  for (int64_t first = 0; first < columns; first += block) {
    fake_quantize_block(format, row.data() + first, std::min(block, columns - first), amax);
  }
}

}  // namespace nybble
