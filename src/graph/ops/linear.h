#pragma once

#include <cstdint>

#include "graph/ops/quantize.h"
#include "nybble/options.h"

namespace nybble {

// x [..., K] -> [..., N]: f(x up^T + bias), or with a gate, f(x gate^T + gate bias) * (x up^T +
// bias). `up` and `gate` are [N, K] in one encoding; biases are [N].
//
// If `input_amax` is not 0, x is u8 and holds E4M3 codes, in steps of input_amax / 448. The result
// is then bf16.
struct LinearOp {
  static constexpr const char* kName = "linear";
  enum Input : uint8_t { kX };
  enum WeightSlot : uint8_t { kUp, kGate, kUpBias, kGateBias };

  Activation activation = Activation::none;
  bool f32_output = false;  // For logits, which stay in f32 on every device.
  // Unless the format is fp32, a QuantizeOp with these settings has already rounded x, so a kernel
  // may multiply its codes.
  Format x_format = Format::fp32;
  float x_amax = 0;
  float input_amax = 0;
  OutputRounding rounding;

  void visit(auto&& field) {
    field("activation", activation);
    field("f32_output", f32_output);
    field("x_format", x_format);
    field("x_amax", x_amax);
    field("input_amax", input_amax);
    rounding.visit(field);
  }
};

}  // namespace nybble
