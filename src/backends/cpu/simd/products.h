#pragma once

// The two multiplications that every product is built from. Weights are expanded once, into
// registers, and any number of input rows pass by them, each adding to its sums in the first-level
// cache. So one loop serves decode and prefill, and a row's bits do not depend on the other rows.

#include <cstring>

#include "backends/cpu/routines.h"
#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// A strip is the outputs handled together. Eight vectors of weights for each of its vectors fill
// half of the registers.
constexpr int64_t kStripVectors = HWY_ARCH_X86 && kLanes < 16 ? 1 : 2;
constexpr int64_t kStripLanes = kStripVectors * kLanes;
constexpr int64_t kStepColumns = 8;

template <int64_t kColumns>
struct FloatStrip {
  Floats weights[kStripVectors][kColumns];
  Floats scales[kStripVectors];

  // sums[row] += scales * (weights . x[row])
  HWY_INLINE void accumulate(const float* x, int64_t x_stride, int64_t rows, float* sums,
                             int64_t sums_stride) const {
    for (; rows > 0; --rows, x += x_stride, sums += sums_stride) {
      Floats dots[kStripVectors];
      NYBBLE_UNROLL
      for (int64_t column = 0; column < kColumns; ++column) {
        const Floats input = splat(x[column]);
        NYBBLE_UNROLL
        for (int64_t v = 0; v < kStripVectors; ++v) {
          dots[v] =
              column == 0 ? weights[v][0] * input : hn::MulAdd(weights[v][column], input, dots[v]);
        }
      }
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kStripVectors; ++v) {
        float* sum = sums + v * kLanes;
        hn::Store(hn::MulAdd(dots[v], scales[v], hn::Load(kF32, sum)), kF32, sum);
      }
    }
  }
};

// Adds the products of 16 columns to `sum`.
template <Element kElement>
HWY_INLINE Ints dot_16(const Bytes* quads, const int8_t* x, Ints sum) {
  // Without VNNI, x86 is fastest with 16-bit sums. A byte would overflow them, so it goes in
  // halves.
  constexpr bool kShortSums = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL;
  auto low = hn::Zero(kI16);
  auto high = hn::Zero(kI16);
  NYBBLE_UNROLL
  for (int64_t quad = 0; quad < 4; ++quad) {
    int32_t word = 0;
    std::memcpy(&word, x + 4 * quad, sizeof word);
    const auto inputs = hn::BitCast(kI8, hn::Set(kI32, word));
    if constexpr (!kShortSums) {
      sum = hn::SumOfMulQuadAccumulate(kI32, quads[quad], inputs, sum);
    } else if constexpr (kElement == Element::int8) {
      low += hn::SatWidenMulPairwiseAdd(kI16, quads[quad] & hn::Set(kU8, 0xF), inputs);
      high += hn::SatWidenMulPairwiseAdd(kI16, hn::ShiftRight<4>(quads[quad]), inputs);
    } else {
      low += hn::SatWidenMulPairwiseAdd(kI16, quads[quad], inputs);
    }
  }
  if constexpr (kShortSums) sum += hn::WidenMulPairwiseAdd(kI32, low, hn::Set(kI16, 1));
  if constexpr (kShortSums && kElement == Element::int8) {
    sum += hn::WidenMulPairwiseAdd(kI32, high, hn::Set(kI16, 16));
  }
  return sum;
}

// A whole block, which has kGroups scales.
template <Element kElement, int64_t kGroups>
struct IntegerStrip {
  Bytes quads[kStripVectors][kBlockColumns / 4];
  Floats scales[kStripVectors][kGroups];
  Floats zero_points[kStripVectors];

  HWY_INLINE void accumulate(const Int8Block* x, int64_t rows, float* sums) const {
    for (; rows > 0; --rows, ++x, sums += kPanelRows) {
      Floats dots[kStripVectors];
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kStripVectors; ++v) dots[v] = dot(v, *x);
      const Floats scale = splat(x->scale);
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kStripVectors; ++v) {
        float* sum = sums + v * kLanes;
        hn::Store(hn::MulAdd(dots[v], scale, hn::Load(kF32, sum)), kF32, sum);
      }
    }
  }

  HWY_INLINE Floats dot(int64_t v, const Int8Block& x) const {
    const Ints first = dot_16<kElement>(quads[v], x.codes.data(), hn::Set(kI32, x.corrections[0]));
    const Ints second = dot_16<kElement>(quads[v] + 4, x.codes.data() + 16,
                                         kGroups == 2 ? hn::Set(kI32, x.corrections[1]) : first);
    Floats last = hn::ConvertTo(kF32, second);
    if constexpr (is_integer(kElement))
      last = hn::NegMulAdd(zero_points[v], splat(x.code_sum), last);
    last *= scales[v][kGroups - 1];
    return kGroups == 2 ? hn::MulAdd(hn::ConvertTo(kF32, first), scales[v][0], last) : last;
  }
};

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
