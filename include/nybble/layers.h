#pragma once

// Single layers, as Programs. x has any rank and float type; the result has its type and device.

#include <cstdint>
#include <memory>
#include <string_view>

#include "nybble/export.h"
#include "nybble/program.h"

namespace nybble {

class LayerPrograms;

class NYBBLE_API Linear {
 public:
  explicit Linear(const Parameter& weight, const Parameter& bias = {},
                  const ProgramOptions& options = {});
  Linear(const LinearParameters& parameters, const ProgramOptions& options);

  // [..., K] -> [..., N]
  Tensor operator()(const Tensor& x, void* stream = nullptr) const;
  ProgramReport explain(int64_t tokens, std::string_view target = "auto") const;

 private:
  std::shared_ptr<const LayerPrograms> programs_;
};

class NYBBLE_API MoE {
 public:
  explicit MoE(const MoeParameters& parameters, const ProgramOptions& options = {});

  // [..., H] and logits [..., E] of any float type -> [..., H]
  Tensor operator()(const Tensor& x, const Tensor& router_logits, void* stream = nullptr) const;
  ProgramReport explain(int64_t tokens, std::string_view target = "auto") const;

 private:
  std::shared_ptr<const LayerPrograms> programs_;
};

// swiglu, geglu, geglu_tanh and clamped_swiglu name gated layers and need `has_gate`. silu,
// gelu, gelu_tanh, relu, relu2 and none name the function alone, and serve with a gate or without.
NYBBLE_API Activation parse_activation(std::string_view name, bool has_gate);
NYBBLE_API Routing parse_routing(std::string_view name);

}  // namespace nybble
