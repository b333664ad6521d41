#pragma once

#include <cstdint>
#include <string_view>

#include "nybble/export.h"

namespace nybble {

// How precisely activations enter a matrix product.
enum class ActivationMode : uint8_t { automatic, full, checkpoint, fp8, int8 };

// Stored by number in graphs: append only. A gated layer computes f(gate) * up, so SwiGLU is `silu`
// with a gate and GeGLU is `gelu` with one.
enum class Activation : uint8_t {
  none,
  silu,
  gelu,
  gelu_tanh,
  relu2,
  clamped_swiglu,  // Gated only: (u + 1) g sigmoid(1.702 g), with g <= 7 and |u| <= 7.
  quick_gelu,      // x sigmoid(1.702 x)
  relu,
};

// How a mixture of experts weighs the experts that it has chosen. Append only.
enum class Routing : uint8_t {
  softmax_of_chosen,  // The same as a softmax over all, renormalised.
  softmax_of_all,
  sigmoid,
  sigmoid_renormalized,  // Divided by 1e-20 plus the sum over the chosen.
};

NYBBLE_API std::string_view to_string(ActivationMode mode);
NYBBLE_API std::string_view to_string(Activation activation);
NYBBLE_API ActivationMode parse_activation_mode(std::string_view name);

}  // namespace nybble
