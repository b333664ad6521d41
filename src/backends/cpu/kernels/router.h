#pragma once

#include <cstdint>
#include <span>

#include "graph/ops/moe.h"

namespace nybble::cpu {

// One of a token's experts.
struct Choice {
  int32_t expert;
  float share;
  int64_t row;  // Among the choices of a pass, once they are grouped by expert.
};

// The floats that `route` needs: a key for each expert and each group.
inline int64_t router_scratch(const MoeOp& op, int64_t experts) { return experts + op.groups; }

// Routes one token. `choice_bias` may be null.
void route(const MoeOp& op, std::span<const float> logits, const float* choice_bias, float* scratch,
           std::span<Choice> chosen);

}  // namespace nybble::cpu
