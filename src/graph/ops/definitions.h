#pragma once

// Each op's definition, and the parts of them that other ops are defined by.

#include <cstdint>
#include <span>
#include <vector>

#include "graph/op.h"
#include "graph/ops/quantize.h"
#include "graph/ops/rope.h"
#include "graph/ops/sample.h"
#include "nybble/options.h"

namespace nybble {

OpDefinition define_activate();
OpDefinition define_adjust_logits();
OpDefinition define_all_gather();
OpDefinition define_all_reduce();
OpDefinition define_attention();
OpDefinition define_binary();
OpDefinition define_cast();
OpDefinition define_concat();
OpDefinition define_constant();
OpDefinition define_dense_attention();
OpDefinition define_elementwise();
OpDefinition define_embedding();
OpDefinition define_feed_tokens();
OpDefinition define_head_linear();
OpDefinition define_latent_heads();
OpDefinition define_linear();
OpDefinition define_logprobs();
OpDefinition define_matmul();
OpDefinition define_moe();
OpDefinition define_quantize();
OpDefinition define_recurrent();
OpDefinition define_reduce();
OpDefinition define_reshape();
OpDefinition define_rms_norm();
OpDefinition define_rope();
OpDefinition define_sample();
OpDefinition define_sigmoid_gate();
OpDefinition define_strided();
OpDefinition define_take_rows();

void check_activation(Activation activation, bool gated);
void check_epsilon(float epsilon);
void check_frequencies(const Weight& frequencies, int64_t head_size);
void check_quantization(const QuantizeOp& op);
// Checks the rounding, and gives the type that it leaves.
ValueType rounded_type(const OutputRounding& rounding, ValueType type);
// Checks the weights at LinearOp's positions, which MoeOp shares, and gives their output width.
int64_t check_projection(const Signature& node, int64_t matrices, Activation activation);

// One matrix of a LinearOp or of a MoeOp's expert, as f32 [outputs, inputs].
struct Projection {
  const float* up = nullptr;
  const float* gate = nullptr;
  const float* up_bias = nullptr;
  const float* gate_bias = nullptr;
  Activation activation = Activation::none;
};

Projection projection_of(const ReferenceArgs& args, int64_t matrix, Activation activation);
void project_row(const Projection& projection, std::span<const float> x, std::span<float> y);
void gather_rows(const Tensor& table, const Tensor& rows, float* output, int64_t first_row = 0);
void normalize_row(std::span<float> x, const float* gain, float epsilon);
// Writes f32 `values`, which it may change, to an output of their shape.
void write_rounded(const OutputRounding& rounding, const Tensor& values, const Tensor& output);
void softmax_row(std::span<float> x);
void rotate_head(float* head, int32_t position, const Tensor& frequencies, const RopeOp& op);
// The chance of each token being sampled; all 0 for a row that gives none.
std::vector<double> sampling_shares(std::span<const float> logits, const SampleSettings& settings);

}  // namespace nybble
