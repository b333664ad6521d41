#pragma once

#include <cstdint>

#include "checkpoint/json.h"
#include "nybble/tensor.h"

namespace nybble::models {

struct RopeTable {
  Tensor frequencies;  // f32 [rotated / 2], in radians per position.
  float gain = 1;
  float score_gain = 1;  // DeepSeek's further factor on whole scores.
  int64_t context = 0;   // The positions that the model can tell apart.
};

// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, which holds both.
RopeTable read_rope_table(const Json& config, int64_t rotated);

// The elements of a head that turn. Unless `partial`, a `partial_rotary_factor` is refused.
int64_t rotated_size(const Json& config, int64_t head_size, bool partial);

}  // namespace nybble::models
