#pragma once

// Who computes what. Plain arithmetic, shared by the plans, the kernels and the tests.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/numeric.h"

namespace nybble::cuda {

// Divides numbers below 2^31 by a multiply and a shift. A division would cost the few-token kernel
// more than a hundred cycles before its first load.
class Divisor {
 public:
  Divisor() = default;
  explicit constexpr Divisor(uint32_t divisor)
      : shift_(31 + static_cast<int>(std::bit_width(divisor - 1))),
        multiplier_(static_cast<uint32_t>((uint64_t{1} << shift_) / divisor + 1)) {}

  constexpr int quotient(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier_ >> shift_);
  }

 private:
  int shift_ = 0;
  uint32_t multiplier_ = 0;
};

// Where part `index` starts when `total` items are cut into `parts` that differ by at most one.
constexpr int share_start(int total, int parts, const Divisor& by_parts, int index) {
  const int each = by_parts.quotient(total);
  return index * each + by_parts.quotient(index * (total - each * parts));
}

// Rows [first, first + count) of the activations, which all meet one matrix.
struct alignas(16) TokenTile {
  int matrix = 0;
  int first = 0;
  int count = 0;
};

// The tiled kernel has a main loop for each multiple of this many tokens.
constexpr int kTileTokenStep = 16;

// Cuts `rows` into the fewest tiles of at most `limit`, as even as whole steps allow.
constexpr TokenTile token_tile(int matrix, int first, int rows, int limit, int index) {
  const int tiles = ceil_div(rows, limit);
  const int steps = ceil_div(rows, kTileTokenStep);
  const auto start = [&](int i) {
    return std::min(rows, (steps / tiles * i + std::min(i, steps % tiles)) * kTileTokenStep);
  };
  return {matrix, first + start(index), start(index + 1) - start(index)};
}

struct TileItem {
  int tile = 0;
  int row_block = 0;
};

// The order of the tiled kernel's work. A band of token tiles meets one block of weight rows after
// another, so that the blocks which run together share both operands in the L2 cache.
constexpr TileItem tile_item(int index, int tiles, int row_blocks) {
  constexpr int kBandTiles = 8;
  const int first = index / (kBandTiles * row_blocks) * kBandTiles;
  const int width = std::min(tiles - first, int{kBandTiles});
  const int place = index - first * row_blocks;
  return {first + place % width, place / width};
}

}  // namespace nybble::cuda
