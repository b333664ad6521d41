#pragma once

#include <cmath>

#include "core/activation.h"

namespace nybble {

// What one token does to the state of one head of a recurrent layer.
struct HeadStep {
  float log_decay = 0;
  float strength = 0;  // Of what the token adds.
};

// `a` includes its bias, and `rate` is exp(log rate). Only the delta rule has a `b`.
NYBBLE_HOST_DEVICE HeadStep head_step(bool delta, float a, float b, float rate) {
  const float dt = fmaxf(a, 0) + log1pf(expf(-fabsf(a)));
  return {-rate * dt, delta ? times_sigmoid(1, b) : dt};
}

}  // namespace nybble
