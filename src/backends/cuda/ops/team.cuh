#pragma once

// For ops that reduce each row to a number, then scale the row by it.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/octet.cuh"
#include "backends/cuda/warp.cuh"

namespace nybble::cuda {

// A thread's part of a row: the octets at column, column + stride, ... With kWhole, the row is a
// whole number of octets.
template <bool kWhole = false>
struct Teammate {
  int threads;
  int64_t row;
  int64_t row_index;  // Of the row's first element.
  int64_t columns;    // Zero for a team past the last row.
  int64_t column;
  int64_t stride;

  NYBBLE_DEVICE explicit Teammate(const TeamSizes& sizes) : threads(sizes.team_threads) {
    row = grid_thread() >> (__ffs(threads) - 1);
    row_index = row * sizes.columns;
    columns = row < sizes.rows ? sizes.columns : 0;
    column = (threadIdx.x & (threads - 1)) * kOctet;
    stride = threads * kOctet;
  }

  // From the row that starts at `first`. What is not there, or is null, reads as zeros.
  NYBBLE_DEVICE RawOctet load(const void* array, DType dtype, int64_t first, int64_t at) const {
    if (!kWhole) return load_octet(array, dtype, first + at, array == nullptr ? 0 : columns - at);
    if (array == nullptr || at >= columns) return {dtype, {}};
    return load_octet(static_cast<const std::byte*>(array) + (first + at) * size_of(dtype), dtype,
                      0, kOctet);
  }
  NYBBLE_DEVICE RawOctet load(const void* array, DType dtype, int64_t at) const {
    return load(array, dtype, row_index, at);
  }
  NYBBLE_DEVICE void store(void* array, DType dtype, int64_t at, const Octet& x) const {
    if (!kWhole) return store_octet(array, dtype, row_index + at, columns - at, x);
    if (at >= columns) return;
    store_octet(static_cast<std::byte*>(array) + (row_index + at) * size_of(dtype), dtype, 0,
                kOctet, x);
  }

  // The whole block calls this, at most once for each kUse.
  template <int kUse = 0, class Combine>
  NYBBLE_DEVICE float reduce(float x, Combine combine) const {
    __shared__ float of_warp[kWarpThreads];
    x = reduce_lanes(x, threads, combine);
    if (threads <= kWarpThreads) return x;
    if (lane_index() == 0) of_warp[warp_index()] = x;
    __syncthreads();
    const int warps = threads / kWarpThreads;
    const int first_warp = warp_index() & -warps;
    return reduce_lanes(of_warp[first_warp + (lane_index() & (warps - 1))], warps, combine);
  }
};

inline LaunchShape shape_of(const TeamSizes& teams) {
  return {.grid = static_cast<unsigned>(teams.blocks()), .threads = teams.block_threads};
}

}  // namespace nybble::cuda
