#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "nybble/format.h"
#include "nybble/options.h"

namespace nybble {

// A mixture of experts: x [..., H] and f32 router logits [..., E] -> [..., H].
//
// Scores are the softmax or the sigmoid of a token's logits, as `routing` says. The token takes the
// `top_k` experts with the largest keys; ties go to the lower index, and a NaN logit or key counts
// as minus infinity. A key is the logit or, with groups or a choice bias [E], score + bias. The
// experts form `groups` equal runs, ranked by the sum of their `keys_per_group` largest keys, and
// only those in the best `top_groups` can be taken.
//
// An expert's share is its score, without the bias, perhaps renormalised, times `scale`. The expert
// is a LinearOp with `up` and perhaps `gate` [E, I, H], then one with `down` [E, H, I]; biases have
// one row per expert. The outputs, biases included, are weighed by their shares and summed. With
// `weigh_inputs`, the share multiplies x instead. `down` may have an encoding of its own.
//
// With `is_share`, the weights hold only a run of the E experts, from `first_expert` on. The others
// are routed to all the same, and add nothing.
struct MoeOp {
  static constexpr const char* kName = "moe";
  enum Input : uint8_t { kX, kRouterLogits };
  enum WeightSlot : uint8_t { kUp, kGate, kUpBias, kGateBias, kDown, kDownBias, kChoiceBias };

  Activation activation = Activation::silu;
  Routing routing = Routing::softmax_of_chosen;
  int32_t top_k = 1;
  int32_t groups = 1;
  int32_t top_groups = 1;
  int32_t keys_per_group = 2;  // 1 or 2.
  float scale = 1;
  bool weigh_inputs = false;
  // Unless the format is fp32, a QuantizeOp with these settings rounds the input of `down`.
  Format inner_format = Format::fp32;
  float inner_amax = 0;
  bool is_share = false;
  int32_t first_expert = 0;
  Format x_format = Format::fp32;  // As in LinearOp.
  float x_amax = 0;

  bool has_sigmoid() const { return routing >= Routing::sigmoid; }
  bool rounds_inner() const { return inner_format != Format::fp32; }

  void visit(auto&& field) {
    field("activation", activation);
    field("routing", routing);
    field("top_k", top_k);
    field("groups", groups);
    field("top_groups", top_groups);
    field("keys_per_group", keys_per_group);
    field("scale", scale);
    field("weigh_inputs", weigh_inputs);
    field("inner_format", inner_format);
    field("inner_amax", inner_amax);
    field("is_share", is_share);
    field("first_expert", first_expert);
    field("x_format", x_format);
    field("x_amax", x_amax);
  }
};

struct Route {
  int64_t expert;
  float share;
};

// The definition of one token's routing, best expert first. `choice_bias` may be null.
std::vector<Route> route_token(const MoeOp& op, std::span<const float> logits,
                               const float* choice_bias);

}  // namespace nybble
