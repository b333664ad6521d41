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
  explicit constexpr Divisor(int divisor)
      : value_(divisor),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(divisor) - 1))),
        multiplier_(static_cast<uint32_t>((uint64_t{1} << shift_) / divisor + 1)) {}

  constexpr int value() const { return value_; }
  constexpr int quotient(int n) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(n)} * multiplier_ >> shift_);
  }

 private:
  int value_;
  int shift_;
  uint32_t multiplier_;
};

// A thread block's panels, in the list of all groups' panels. A group is a matrix with its tokens.
struct StreamShare {
  int first_panel = 0;
  int end_panel = 0;
};

// A warp's next chunk, and the number that it has left. A run is its chunks of one panel.
struct StreamCursor {
  int group = 0;
  int panel = 0;
  int chunk = 0;
  int left = 0;

  constexpr int run(int panel_chunks) const { return std::min(left, panel_chunks - chunk); }
  constexpr void finish_run(int run, int group_panels) {
    left -= run;
    chunk = 0;
    if (++panel == group_panels) {
      panel = 0;
      ++group;
    }
  }
};

// The few-token kernel's work: panels are cut evenly among blocks, and their chunks among warps.
class StreamSchedule {
 public:
  constexpr StreamSchedule(int blocks, int warps, int panels, int chunks)
      : by_blocks_(blocks), by_warps_(warps), by_panels_(panels), by_chunks_(chunks) {}

  constexpr StreamShare share(int groups, int block) const {
    const int panels = groups * by_panels_.value();
    return {cut(panels, by_blocks_, block), cut(panels, by_blocks_, block + 1)};
  }

  constexpr int group_of(int panel) const { return by_panels_.quotient(panel); }

  constexpr StreamCursor start(const StreamShare& share, int warp) const {
    const int first = first_chunk(share, warp);
    const int skipped = by_chunks_.quotient(first);
    const int group = group_of(share.first_panel + skipped);
    return {group, share.first_panel + skipped - group * by_panels_.value(),
            first - skipped * by_chunks_.value(), first_chunk(share, warp + 1) - first};
  }

  // Whether the later warp `other` starts inside the panel that `warp` leaves unfinished.
  constexpr bool continues(const StreamShare& share, int warp, int other) const {
    const int chunks = by_chunks_.value();
    const int panel_end = by_chunks_.quotient(first_chunk(share, warp + 1) + chunks - 1) * chunks;
    return first_chunk(share, other) < panel_end;
  }

 private:
  // Where part `index` starts when `total` is cut into parts that differ by at most one.
  static constexpr int cut(int total, const Divisor& parts, int index) {
    const int each = parts.quotient(total);
    return index * each + parts.quotient(index * (total - each * parts.value()));
  }

  constexpr int first_chunk(const StreamShare& share, int warp) const {
    return cut((share.end_panel - share.first_panel) * by_chunks_.value(), by_warps_, warp);
  }

  Divisor by_blocks_, by_warps_, by_panels_, by_chunks_;
};

// Rows [first, first + count) of the activations, which all meet one matrix.
struct alignas(16) TokenTile {
  int matrix = 0;
  int first = 0;
  int count = 0;
  int arrivals = 0;  // Of the warps that have finished their share of its first product.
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
