#pragma once

// The multiplications that every projection is built from. Weights are expanded once, into
// registers, and any number of input rows pass by them, each adding to its sums in the first-level
// cache. So one loop serves decode and prefill, and a row's bits do not depend on the other rows.

#include <cstring>

#include "backends/cpu/routines.h"
#include "backends/cpu/simd/decoders.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// A strip is the outputs handled together. Eight vectors of weights for each of its vectors fill
// half of the registers.
constexpr int64_t kStripVectors = kRegisters / 16;
constexpr int64_t kStripLanes = kStripVectors * kLanes;
constexpr int64_t kStepWords = 8;

// What a block's products meet before they are summed. Each kind costs an operation more.
enum class Scaling : uint8_t { none, one_group, two_groups, zero_points };

constexpr int64_t groups_of(Scaling scaling) { return scaling == Scaling::two_groups ? 2 : 1; }

// One step of one staged row.
using StepWords = std::array<float, kStepWords>;

template <Precision kPrecision, Scaling kScaling>
struct FloatStrip {
  Floats weights[kStripVectors][kStepWords];
  Floats scales[kStripVectors];

  // sums[row] += scales * (weights . x[row])
  HWY_INLINE void accumulate(const StepWords* x, int64_t rows, float* sums) const {
    for (; rows > 0; --rows, ++x, sums += kPanelRows) {
      Floats dots[kStripVectors];
      NYBBLE_UNROLL
      for (int64_t word = 0; word < kStepWords; ++word) {
        const Floats input = splat((*x)[word]);
        NYBBLE_UNROLL
        for (int64_t v = 0; v < kStripVectors; ++v) {
          dots[v] =
              multiply_add<kPrecision>(weights[v][word], input, word == 0 ? splat(0) : dots[v]);
        }
      }
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kStripVectors; ++v) {
        const Floats sum = hn::Load(kF32, sums + v * kLanes);
        hn::Store(kScaling == Scaling::none ? dots[v] + sum : hn::MulAdd(dots[v], scales[v], sum),
                  kF32, sums + v * kLanes);
      }
    }
  }
};

// Without VNNI, x86 is fastest with 16-bit sums.
constexpr bool kShortSums = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL;

// By how much a weight exceeds its code as it is multiplied. x86 takes one operand unsigned, and
// Arm takes both signed.
constexpr int32_t dot_bias(Element element) { return HWY_ARCH_X86 ? code_bias(element) : 0; }

// Adds the products of 16 columns to `sum`.
template <Element kElement>
HWY_INLINE Ints dot_16(const Bytes* quads, const int8_t* x, Ints sum) {
  auto low = hn::Zero(kI16);
  auto high = hn::Zero(kI16);
  NYBBLE_UNROLL
  for (int64_t quad = 0; quad < 4; ++quad) {
    int32_t word = 0;
    std::memcpy(&word, x + 4 * quad, sizeof word);
    const auto inputs = hn::BitCast(kI8, hn::Set(kI32, word));
    if constexpr (dot_bias(kElement) == 0) {
      sum = hn::SumOfMulQuadAccumulate(kI32, hn::BitCast(kI8, quads[quad]), inputs, sum);
    } else if constexpr (!kShortSums) {
      sum = hn::SumOfMulQuadAccumulate(kI32, quads[quad], inputs, sum);
    } else if constexpr (kElement == Element::int8) {  // A whole byte would overflow.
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

// A whole block.
template <Element kElement, Scaling kScaling>
struct IntegerStrip {
  static constexpr int64_t kGroups = groups_of(kScaling);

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
    if (kScaling == Scaling::zero_points) {
      last = hn::NegMulAdd(zero_points[v], splat(x.code_sum), last);
    }
    if (kScaling != Scaling::none) last *= scales[v][kGroups - 1];
    return kGroups == 2 ? hn::MulAdd(hn::ConvertTo(kF32, first), scales[v][0], last) : last;
  }
};

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
