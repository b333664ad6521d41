#include "graph/ops/linear.h"

#include <cmath>
#include <vector>

#include "core/activation.h"
#include "core/error.h"
#include "formats/scalars.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<LinearOp>();
  const int64_t outputs = check_projection(node, 1, op.activation);
  ValueType y = node.input(LinearOp::kX);
  y.shape.back() = {outputs};
  require(std::isfinite(op.input_amax) &&
              (y.dtype == DType::u8 ? op.input_amax > 0 : op.input_amax == 0),
          "x: expected uint8 codes just if there is an input amax");
  if (y.dtype == DType::u8) y.dtype = DType::bf16;
  if (op.f32_output) y.dtype = DType::f32;
  return {rounded_type(op.rounding, y)};
}

float affine(std::span<const float> x, const float* matrix, const float* bias, size_t output) {
  const float* row = matrix + output * x.size();
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < x.size(); ++i) sum += x[i] * row[i];
  return bias != nullptr ? sum + bias[output] : sum;
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<LinearOp>();
  const Projection projection = projection_of(args, 0, op.activation);
  const int64_t inputs = args.width(LinearOp::kX);
  const Tensor y = Tensor::empty(DType::f32, args.outputs[0].shape);
  const int64_t outputs = y.shape.back();
  const bool codes = op.input_amax != 0;
#pragma omp parallel for schedule(dynamic)
  for (int64_t row = 0; row < args.rows(LinearOp::kX); ++row) {
    std::vector<float> x(inputs);
    for (int64_t i = 0, at = row * inputs; i < inputs; ++i, ++at) {
      x[i] = codes ? decode_e4m3(args.input<uint8_t>(LinearOp::kX)[at]) * (op.input_amax / kE4M3Max)
                   : args.input(LinearOp::kX)[at];
    }
    if (args.round_activations && !codes) args.round_activations(LinearOp::kUp, x);
    project_row(projection, x, std::span(y.as<float>() + row * outputs, outputs));
  }
  write_rounded(op.rounding, y, args.outputs[0]);
}

}  // namespace

int64_t check_projection(const Signature& node, int64_t matrices, Activation activation) {
  const Weight& up = *node.weight(LinearOp::kUp);
  const Weight* gate = node.weight(LinearOp::kGate);
  check_activation(activation, gate != nullptr);
  if (node.width(LinearOp::kX) != up.columns) {
    node.refuse(LinearOp::kX, text("a last axis of {} like the weight's", up.columns));
  }
  node.expect_matrices(LinearOp::kUp, {matrices, up.rows, up.columns});
  node.expect_matrices(LinearOp::kGate, {matrices, up.rows, up.columns});
  node.expect_values(LinearOp::kUpBias, matrices * up.rows);
  node.expect_values(LinearOp::kGateBias, matrices * up.rows);
  if (gate == nullptr) {
    require(node.weight(LinearOp::kGateBias) == nullptr, "a gate bias needs a gate");
  } else if (gate->encoding != up.encoding) {
    fail("gate ({}): expected {} like up, found {}", gate->name, to_string(up.encoding),
         to_string(gate->encoding));
  }
  return up.rows;
}

Projection projection_of(const ReferenceArgs& args, int64_t matrix, Activation activation) {
  const int64_t matrices = args.weights[LinearOp::kUp]->shape[0];
  const auto part = [&](size_t slot) { return args.weight_part(slot, matrix, matrices); };
  return {.up = part(LinearOp::kUp),
          .gate = part(LinearOp::kGate),
          .up_bias = part(LinearOp::kUpBias),
          .gate_bias = part(LinearOp::kGateBias),
          .activation = activation};
}

void project_row(const Projection& projection, std::span<const float> x, std::span<float> y) {
  for (size_t i = 0; i < y.size(); ++i) {
    const float up = affine(x, projection.up, projection.up_bias, i);
    y[i] = projection.gate == nullptr
               ? activate(projection.activation, up)
               : activate_gated(projection.activation,
                                affine(x, projection.gate, projection.gate_bias, i), up);
  }
}

OpDefinition define_linear() {
  return {.name = LinearOp::kName,
          .inputs = {{"x", InputKind::codes}},
          .weights = {{.name = "up", .optional = false}, {"gate"}, {"bias"}, {"gate bias"}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
