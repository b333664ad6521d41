#pragma once

// core/activation.h on vectors.

#include "backends/cpu/simd/vectors.h"
#include "nybble/options.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

HWY_INLINE Floats times_sigmoid(Floats x, Floats of) {
  return x / (splat(1) + exponential(hn::Neg(of)));
}

// The normal distribution function, by Abramowitz and Stegun 26.2.17: within 7.5e-8.
HWY_INLINE Floats normal_cdf(Floats x) {
  const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.2316419F), splat(1));
  Floats series = splat(1.330274429F);
  NYBBLE_UNROLL
  for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = hn::MulAdd(series, t, splat(term));
  }
  const Floats tail = series * t * splat(0.39894228F) * exponential(x * x * splat(-0.5F));
  return hn::IfThenElse(hn::Lt(x, splat(0)), tail, splat(1) - tail);
}

HWY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return times_sigmoid(x,
                           splat(1.59576912F) * x * hn::MulAdd(splat(0.044715F) * x, x, splat(1)));
    case Activation::relu2:
      return hn::IfThenZeroElse(hn::Lt(x, splat(0)), x * x);
    case Activation::quick_gelu:
      return times_sigmoid(x, splat(1.702F) * x);
    case Activation::relu:
      return hn::IfThenZeroElse(hn::Lt(x, splat(0)), x);
    default:
      return x;
  }
}

HWY_INLINE Floats activate_gated(Activation activation, Floats gate, Floats up) {
  if (activation != Activation::clamped_swiglu) return activate(activation, gate) * up;
  const Floats limit = splat(7);
  const Floats g = hn::IfThenElse(hn::Gt(gate, limit), limit, gate);
  const Floats u = hn::IfThenElse(hn::Gt(hn::Abs(up), limit), hn::CopySign(limit, up), up);
  return (u + splat(1)) * times_sigmoid(g, splat(1.702F) * g);
}

inline void activate_row(Activation activation, const float* x, const float* up, int64_t count,
                         float* y) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats value = load_some(x + i, count - i);
    store_some(up == nullptr ? activate(activation, value)
                             : activate_gated(activation, value, load_some(up + i, count - i)),
               y + i, count - i);
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
