#pragma once

// Quantizing a row of activations for the 8-bit tensor cores, with one scale.

#include <cuda_fp8.h>

#include "backends/cuda/matmul/mma.h"
#include "backends/cuda/ops/octet.cuh"
#include "backends/cuda/warp.cuh"
#include "formats/block_codec.h"

namespace nybble::cuda {

// The largest magnitude, as the bits of a float. As an integer NaN is the largest of all, so it
// reaches the result through the scale.
NYBBLE_DEVICE uint32_t largest_bits(const RawOctet& bf16) {
  uint32_t pair = 0;
#pragma unroll
  for (int i = 0; i < kOctet / 2; ++i) pair = __vmaxu2(pair, bf16.words[i] & 0x7FFF7FFF);
  return max(pair << 16, pair & 0xFFFF0000);
}

constexpr int kMostRowThreads = 1024;

NYBBLE_DEVICE uint32_t largest_in_block(uint32_t bits) {
  __shared__ uint32_t by_warp[kMostRowThreads / kWarpThreads];
  by_warp[warp_index()] = __reduce_max_sync(kAllLanes, bits);
  __syncthreads();
  return __reduce_max_sync(kAllLanes, by_warp[min(lane_index(), blockDim.x / kWarpThreads - 1)]);
}

template <Mma kMma>
class Narrower {
 public:
  // A power of two costs E4M3 no precision, and rounds the same if the largest value moves a
  // little.
  NYBBLE_DEVICE explicit Narrower(uint32_t largest_bits) {
    const float amax = __uint_as_float(largest_bits);
    const float step = block_scale(kMma == Mma::e4m3 ? Format::mxfp8 : Format::int8, amax).step;
    inverse_ = 1 / step;
    scale_ = isnan(amax) ? amax : step;
  }

  NYBBLE_DEVICE float scale() const { return scale_; }

  NYBBLE_DEVICE uint2 encode(const Octet& x) const {
    const auto four = [&](int i) {
      return encode_two(x.at[i], x.at[i + 1]) | encode_two(x.at[i + 2], x.at[i + 3]) << 16;
    };
    return {four(0), four(4)};
  }

 private:
  NYBBLE_DEVICE uint32_t encode_two(float low, float high) const {
    const float2 two{low * inverse_, high * inverse_};
    if (kMma == Mma::e4m3) return __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, __NV_E4M3);
    return (__float2int_rn(two.x) & 0xFF) | (__float2int_rn(two.y) & 0xFF) << 8;
  }

  float inverse_;
  float scale_;
};

}  // namespace nybble::cuda
