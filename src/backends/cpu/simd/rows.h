#pragma once

// Passes over one row of floats.

#include <cmath>
#include <limits>

#include "backends/cpu/routines.h"
#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline void rms_norm(const float* x, const float* gain, float epsilon, int64_t count, float* y) {
  Floats squares = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = load_some(x + i, count - i);
    prefetch(y + i);
    squares = hn::MulAdd(value, value, squares);
  }
  const Floats scale = splat(1 / std::sqrt(hn::ReduceSum(kF32, squares) / count + epsilon));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats normed = load_some(x + i, count - i) * scale;
    store_some(gain == nullptr ? normed : normed * load_some(gain + i, count - i), y + i,
               count - i);
  }
}

inline float largest(const float* x, int64_t count) {
  Floats maxima = splat(-kInfinity);
  auto is_nan = hn::MaskFalse(kF32);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value =
        count - i >= kLanes ? hn::LoadU(kF32, x + i) : hn::LoadNOr(maxima, kF32, x + i, count - i);
    maxima = hn::Max(maxima, value);
    is_nan = hn::Or(is_nan, hn::IsNaN(value));
  }
  return hn::AllFalse(kF32, is_nan) ? hn::ReduceMax(kF32, maxima) : NAN;
}

inline void exponentiate(const float* x, float shift, float divisor, int64_t count, float* y) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats exponent = (load_some(x + i, count - i) - splat(shift)) / splat(divisor);
    store_some(exponential(exponent), y + i, count - i);
  }
}

inline Tally tally(const float* logits, const float* weights, float threshold, int64_t count) {
  // Sums move to a double this often, before they grow large enough to swallow small weights.
  constexpr int64_t kRun = 64 * kLanes;
  Tally result;
  Floats smallest_kept = splat(kInfinity);
  Floats largest_dropped = splat(-kInfinity);
  for (int64_t first = 0; first < count; first += kRun) {
    Floats sums = splat(0);
    for (int64_t i = first; i < std::min(first + kRun, count); i += kLanes) {
      // Lanes past the end hold NaN, which is neither kept nor dropped.
      const Floats logit = count - i >= kLanes
                               ? hn::LoadU(kF32, logits + i)
                               : hn::LoadNOr(splat(NAN), kF32, logits + i, count - i);
      const auto kept = hn::Ge(logit, splat(threshold));
      const auto dropped = hn::Lt(logit, splat(threshold));
      result.count += static_cast<int64_t>(hn::CountTrue(kF32, kept));
      sums += hn::IfThenElseZero(kept, load_some(weights + i, count - i));
      smallest_kept = hn::Min(smallest_kept, hn::IfThenElse(kept, logit, splat(kInfinity)));
      largest_dropped = hn::Max(largest_dropped, hn::IfThenElse(dropped, logit, splat(-kInfinity)));
    }
    result.weight += hn::ReduceSum(kF32, sums);
  }
  result.smallest_kept = hn::ReduceMin(kF32, smallest_kept);
  result.largest_dropped = hn::ReduceMax(kF32, largest_dropped);
  return result;
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
