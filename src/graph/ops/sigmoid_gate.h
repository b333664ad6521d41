#pragma once

#include <cstdint>

namespace nybble {

// x [..., K] -> x * sigmoid(gate). The gate is [..., K], or [..., 1] for a whole row.
struct SigmoidGateOp {
  static constexpr const char* kName = "sigmoid_gate";
  enum Input : uint8_t { kX, kGate };

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
