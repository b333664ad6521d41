#pragma once

// Rounding to a 4-bit or 8-bit format, for the kernels that do it on the way out.

#include <type_traits>

#include "backends/cuda/ptx.cuh"
#include "formats/block_codec.h"
#include "graph/ops/quantize.h"

namespace nybble::cuda {

// What decoding the code of `x` would give, in a third of the instructions. NaN stays NaN.
template <Element kElement>
NYBBLE_DEVICE float nearest_value(float x) {
  static_assert(kElement == Element::e2m1 || kElement == Element::e4m3);
  using Type = std::conditional_t<kElement == Element::e2m1, Minifloat<2, 1>, Minifloat<4, 3>>;
  float magnitude = kElement == Element::e2m1 ? kE2M1Max : kE4M3Max;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(magnitude) : "f"(fabsf(x)));
  // The float whose neighbours are spaced like the type's values near x.
  const float power = fmaxf(magnitude, float_from_bits(Type::kSmallestNormal));
  const float grid = float_from_bits((bits_of(power) & 0x7F800000) + (Type::kShift << 23));
  return copysignf(magnitude + grid - grid, x);
}

// In E4M3; `low` comes first in memory.
NYBBLE_DEVICE uint32_t two_codes(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return encode_e4m3(low) | uint32_t{encode_e4m3(high)} << 8;
#endif
}

// Divides finite values by one step. The correction keeps a tie a tie.
class Divider {
 public:
  NYBBLE_DEVICE explicit Divider(float step) : step_(step) { inverse_ = __fdividef(1, step); }

  NYBBLE_DEVICE float operator()(float x) const {
    const float guess = x * inverse_;
    return fmaf(fmaf(-guess, step_, x), inverse_, guess);
  }

 private:
  float step_;
  float inverse_;
};

template <int kCount>
NYBBLE_DEVICE float largest_magnitude(const float (&values)[kCount]) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = fmaxf(amax, fabsf(value));
  return amax;
}

// Rounds neighbouring bf16 values if the format is one of kFormats. The lanes that share a block
// lie `distance` apart in an aligned run, all of which calls this.
template <Format... kFormats, int kPairs>
NYBBLE_DEVICE void round_pairs(const OutputRounding& rounding, uint32_t (&pairs)[kPairs],
                               int distance = 1, bool whole_warp = false) {
  const auto round_as = [&]<Format kFormat>() {
    constexpr Encoding kEncoding = describe(kFormat).encoding;
    float values[2 * kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      values[2 * i] = low_bf16(pairs[i]);
      values[2 * i + 1] = high_bf16(pairs[i]);
    }
    float amax = 0;
    if constexpr (kEncoding.group != 0) {
      const int run = kEncoding.group / (2 * kPairs) * distance;
      const uint32_t lanes = kAllLanes >> (kWarpThreads - run)
                                              << (threadIdx.x % kWarpThreads & -run);
      amax = largest_magnitude(values);
      for (int apart = distance; apart < run; apart *= 2) {
        amax = fmaxf(amax, __shfl_xor_sync(whole_warp ? kAllLanes : lanes, amax, apart));
      }
    }
    const float step = fake_quantize_step(kFormat, amax, rounding.amax);
    const Divider divide(step);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = pack_bf16(nearest_value<kEncoding.element>(divide(values[2 * i])) * step,
                           nearest_value<kEncoding.element>(divide(values[2 * i + 1])) * step);
    }
  };
  ((rounding.format == kFormats ? round_as.template operator()<kFormats>() : void()), ...);
}

// Writes eight bf16 values from element `index` on, as `rounding` asks. Neighbouring lanes hold a
// block between them.
template <Format... kFormats>
NYBBLE_DEVICE void write_rounded(const OutputRounding& rounding, const uint32_t (&values)[4],
                                 void* array, int64_t index) {
  uint32_t pairs[] = {values[0], values[1], values[2], values[3]};
  if (rounding.codes) {
    const Divider divide(fake_quantize_step(Format::fp8, 0, rounding.amax));
#pragma unroll
    for (uint32_t& pair : pairs) pair = two_codes(divide(low_bf16(pair)), divide(high_bf16(pair)));
    *reinterpret_cast<uint2*>(static_cast<uint8_t*>(array) + index) = {pairs[0] | pairs[1] << 16,
                                                                       pairs[2] | pairs[3] << 16};
    return;
  }
  round_pairs<kFormats...>(rounding, pairs);
  *reinterpret_cast<uint4*>(static_cast<uint16_t*>(array) + index) = {pairs[0], pairs[1], pairs[2],
                                                                      pairs[3]};
}

}  // namespace nybble::cuda
