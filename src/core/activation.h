#pragma once

// The activation functions on one value, for references and device epilogues.

#include <cmath>

#include "core/numeric.h"
#include "nybble/options.h"

namespace nybble {

NYBBLE_HOST_DEVICE float times_sigmoid(float x, float of) {
#ifdef __CUDA_ARCH__
  return __fdividef(x, 1 + __expf(-of));
#else
  return x / (1 + expf(-of));
#endif
}

NYBBLE_HOST_DEVICE float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::gelu:
      return 0.5F * x * (1 + erff(x * 0.70710678F));
    case Activation::gelu_tanh:  // (1 + tanh z) / 2 is sigmoid(2 z).
      return times_sigmoid(x, 1.59576912F * x * (1 + 0.044715F * x * x));
    case Activation::relu2:
      return x < 0 ? 0 : x * x;
    case Activation::quick_gelu:
      return times_sigmoid(x, 1.702F * x);
    case Activation::relu:
      return x < 0 ? 0 : x;
    default:
      return x;
  }
}

NYBBLE_HOST_DEVICE float activate_gated(Activation activation, float gate, float up) {
  if (activation != Activation::clamped_swiglu) return activate(activation, gate) * up;
  const float g = gate > 7 ? 7 : gate;
  const float u = fabsf(up) > 7 ? copysignf(7, up) : up;
  return (u + 1) * times_sigmoid(g, 1.702F * g);
}

}  // namespace nybble
