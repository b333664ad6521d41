#pragma once

// What the lanes of a warp work out together. All 32 must call.

#include "backends/cuda/ptx.cuh"

namespace nybble::cuda {

NYBBLE_DEVICE int lane_index() { return threadIdx.x % kWarpThreads; }
NYBBLE_DEVICE int warp_index() { return threadIdx.x / kWarpThreads; }

// Within each run of `lanes` lanes, a power of two; every lane of the run gets the same bits.
template <class T, class Combine>
NYBBLE_DEVICE T reduce_lanes(T x, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    if (distance < lanes) x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

struct Sum {
  template <class T>
  NYBBLE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <class T>
  NYBBLE_DEVICE T operator()(T a, T b) const {
    return max(a, b);  // Ignores NaN.
  }
};

}  // namespace nybble::cuda
