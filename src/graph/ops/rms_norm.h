#pragma once

#include <cstdint>

#include "graph/ops/quantize.h"

namespace nybble {

struct Node;

// x [..., K] -> x / sqrt(mean(x^2) + epsilon) * gain, over the last axis. The gain [K] is optional.
// With a residual, x + residual is normalised, and that sum is a second output. The sum may also
// have an extra term, as shared experts give, which an f32 gate [..., 1] weighs by its sigmoid.
//
// A `centred` norm is a layer norm: it first takes the row's mean away. The optional bias [K] is
// added last. With a residual, the optional scale [K] multiplies x before the sum.
struct RmsNormOp {
  static constexpr const char* kName = "rms_norm";
  enum Input : uint8_t { kX, kResidual, kExtra, kExtraGate };
  enum WeightSlot : uint8_t { kGain, kBias, kScale };
  enum Output : uint8_t { kNormed, kSum };

  float epsilon = 1e-6F;
  bool centred = false;
  // Unless the format is fp32, what is normalised first goes through a QuantizeOp with these
  // settings. The second output does not.
  Format input_format = Format::fp32;
  float input_amax = 0;
  OutputRounding rounding;

  void visit(auto&& field) {
    field("epsilon", epsilon);
    field("centred", centred);
    field("input_format", input_format);
    field("input_amax", input_amax);
    rounding.visit(field);
  }
};

// Whether a node is an RmsNormOp that is not centred, and has no bias, scale or rounding.
bool is_plain_rms_norm(const Node& node);

}  // namespace nybble
