#include "nybble/options.h"

#include <array>

#include "core/error.h"

namespace nybble {
namespace {

constexpr std::array kModeNames{"auto", "full", "checkpoint", "fp8", "int8"};

}  // namespace

std::string_view to_string(ActivationMode mode) { return kModeNames.at(static_cast<size_t>(mode)); }

std::string_view to_string(Activation activation) {
  constexpr std::array kNames{"none",  "silu",           "gelu",       "gelu_tanh",
                              "relu2", "clamped_swiglu", "quick_gelu", "relu"};
  return kNames.at(static_cast<size_t>(activation));
}

ActivationMode parse_activation_mode(std::string_view name) {
  for (size_t i = 0; i < kModeNames.size(); ++i) {
    if (name == kModeNames.at(i)) return static_cast<ActivationMode>(i);
  }
  fail("activations: expected auto, full, checkpoint, fp8 or int8, found '{}'", name);
}

}  // namespace nybble
