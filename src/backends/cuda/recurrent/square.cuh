#pragma once

// 16 x 16 matrices spread over a warp as tensor cores take them. Each lane holds a pair of
// neighbouring columns of each quarter: top left, bottom left, top right, bottom right.

#include "backends/cuda/recurrent/sizes.h"
#include "backends/cuda/warp.cuh"

namespace nybble::cuda::recurrent {

constexpr int kSide = 16;
constexpr int kQuarters = 4;
static_assert(kSide == kChunkRows);

NYBBLE_DEVICE int row_of(int quarter) { return quarter % 2 * 8 + lane_index() / 4; }
NYBBLE_DEVICE int column_of(int quarter) { return quarter / 2 * 8 + lane_index() % 4 * 2; }

// In bf16.
struct Rounded {
  uint32_t pairs[kQuarters];

  NYBBLE_DEVICE Rounded transpose() const {
    return {{transpose_matrix(pairs[0]), transpose_matrix(pairs[2]), transpose_matrix(pairs[1]),
             transpose_matrix(pairs[3])}};
  }

  // visit(pair, row, column)
  template <class Visit>
  NYBBLE_DEVICE void for_each_pair(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) visit(pairs[i], row_of(i), column_of(i));
  }
};

// In f32.
struct Square {
  float2 pairs[kQuarters];

  static NYBBLE_DEVICE Square widen(const Rounded& x) {
    Square result;
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) {
      result.pairs[i] = {low_bf16(x.pairs[i]), high_bf16(x.pairs[i])};
    }
    return result;
  }

  NYBBLE_DEVICE Rounded round() const {
    Rounded result;
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) result.pairs[i] = pack_bf16(pairs[i].x, pairs[i].y);
    return result;
  }

  // Adds a b^T.
  NYBBLE_DEVICE void add_product(const Rounded& a, const Rounded& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2& top = pairs[2 * half];
      float2& bottom = pairs[2 * half + 1];
      float sums[4] = {top.x, top.y, bottom.x, bottom.y};
      mma_bf16(sums, a.pairs, b.pairs[half], b.pairs[2 + half]);
      top = {sums[0], sums[1]};
      bottom = {sums[2], sums[3]};
    }
  }

  // visit(pair, row, column)
  template <class Visit>
  NYBBLE_DEVICE void for_each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) visit(pairs[i], row_of(i), column_of(i));
  }

  // visit(element, row, column)
  template <class Visit>
  NYBBLE_DEVICE void for_each(Visit visit) {
    for_each_pair([&](float2& pair, int row, int column) {
      visit(pair.x, row, column);
      visit(pair.y, row, column + 1);
    });
  }

  // visit(element, the other's element, column)
  template <class Visit>
  NYBBLE_DEVICE void zip(const Square& other, Visit visit) {
#pragma unroll
    for (int i = 0; i < kQuarters; ++i) {
      visit(pairs[i].x, other.pairs[i].x, column_of(i));
      visit(pairs[i].y, other.pairs[i].y, column_of(i) + 1);
    }
  }
};

// 16 channels of a tile in shared memory, as [row, channel].
template <int kChannels>
NYBBLE_DEVICE Rounded rows_by_channels(const Tile<kChannels>& tile, int first_channel) {
  const int quarter = lane_index() / 8;
  Rounded x;
  load_matrices_transposed(
      x.pairs,
      shared_address(tile.at[quarter % 2][first_channel + quarter / 2 * 8 + lane_index() % 8]));
  return x;
}

// The same as [channel, row].
template <int kChannels>
NYBBLE_DEVICE Rounded channels_by_rows(const Tile<kChannels>& tile, int first_channel) {
  Rounded x;
  load_matrices(
      x.pairs, shared_address(tile.at[lane_index() / kSide][first_channel + lane_index() % kSide]));
  return x;
}

template <int kChannels>
NYBBLE_DEVICE void store_column(Tile<kChannels>& tile, int channel,
                                const float (&rows)[kChunkRows]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](int i) { return pack_bf16(rows[8 * half + i], rows[8 * half + i + 1]); };
    *reinterpret_cast<uint4*>(tile.at[half][channel]) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace nybble::cuda::recurrent
