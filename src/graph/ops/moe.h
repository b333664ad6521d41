#pragma once

#include <cstdint>
#include "nybble/options.h"

namespace nybble {

// A mixture of experts: x [..., H] and f32 router logits [..., E] -> [..., H].
//
// Each token takes the `top_k` experts with the largest logits; ties go to the lower index, and NaN
// counts as the smallest value. An expert is a LinearOp with `up` and perhaps `gate` [E, I, H],
// then one with `down` [E, H, I]; biases have one row per expert. The outputs, biases included, are
// weighed by `routing` and summed. `down` may have an encoding of its own.
struct MoeOp {
  static constexpr const char* kName = "moe";
  enum Input : uint8_t { kX, kRouterLogits };
  enum WeightSlot : uint8_t { kUp, kGate, kUpBias, kGateBias, kDown, kDownBias };

  Activation activation = Activation::silu;
  Routing routing = Routing::softmax_of_chosen;
  int32_t top_k = 1;

  void visit(auto&& field) {
    field("activation", activation);
    field("routing", routing);
    field("top_k", top_k);
  }
};

}  // namespace nybble
