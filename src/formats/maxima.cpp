#include "formats/maxima.h"

#include <algorithm>
#include <utility>

#include "formats/descriptor.h"
#include "formats/row_encoder.h"

namespace nybble {

Maxima::Maxima(const WeightSource& source, MatrixRef matrix, int64_t index)
    : source_(source),
      matrix_(std::move(matrix)),
      index_(index),
      bands_(ceil_div(matrix_.rows, kTileRows)) {}

std::span<const float> Maxima::of_tiles(int64_t row) {
  Band& band = bands_[row / kTileRows];
  const std::scoped_lock lock(band.mutex);
  if (!band.tiles.empty()) return band.tiles;

  constexpr int64_t kTileColumns = describe(Format::fp8_block).encoding.group;
  const int64_t first = row / kTileRows * kTileRows;
  const Rows rows = source_.read(matrix_, index_ * matrix_.rows + first,
                                 std::min<int64_t>(kTileRows, matrix_.rows - first));
  std::vector<float> values(rows.columns);
  std::vector<float> tiles(ceil_div(rows.columns, kTileColumns));
  for (int64_t i = 0; i < rows.rows; ++i) {
    decode_row(rows, i, values.data());
    raise_maxima(values, kTileColumns, tiles.data());
  }
  band.tiles = std::move(tiles);
  return band.tiles;
}

float Maxima::of_matrix() {
  if (const float known = whole_; !(known < 0)) return known;
  const auto bands = std::ssize(bands_);
  for (int64_t band = next_band_++; band < bands; band = next_band_++) of_tiles(band * kTileRows);
  float amax = 0;
  for (int64_t band = 0; band < bands; ++band) {
    const std::span<const float> tiles = of_tiles(band * kTileRows);
    raise_maxima(tiles, std::ssize(tiles), &amax);
  }
  whole_ = amax;
  return amax;
}

}  // namespace nybble
