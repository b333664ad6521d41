#pragma once

#include <cstdint>

namespace nybble {

// x [..., K] -> x / sqrt(mean(x^2) + epsilon) * gain, over the last axis. The gain [K] is optional.
// With a residual, x + residual is normalised, and that sum is a second output. The sum may also
// have an extra term, as shared experts give, which an f32 gate [..., 1] weighs by its sigmoid.
struct RmsNormOp {
  static constexpr const char* kName = "rms_norm";
  enum Input : uint8_t { kX, kResidual, kExtra, kExtraGate };
  enum WeightSlot : uint8_t { kGain };
  enum Output : uint8_t { kNormed, kSum };

  float epsilon = 1e-6F;

  void visit(auto&& field) { field("epsilon", epsilon); }
};

}  // namespace nybble
