#pragma once

#include <cstdint>
#include "nybble/options.h"

namespace nybble {

// f(x), or with `up` of the same shape, the gated form with x as the gate.
struct ActivateOp {
  static constexpr const char* kName = "activate";
  enum Input : uint8_t { kX, kUp };

  Activation activation = Activation::silu;

  void visit(auto&& field) { field("activation", activation); }
};

}  // namespace nybble
