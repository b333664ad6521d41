#include "graph/ops/rms_norm.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/activation.h"
#include "core/error.h"
#include "formats/quantize.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const ValueType& x = node.input(RmsNormOp::kX);
  const auto op = node.as<RmsNormOp>();
  check_epsilon(op.epsilon);
  if (op.input_format != Format::fp32) check_quantization({op.input_format, op.input_amax});
  for (const size_t slot : {RmsNormOp::kGain, RmsNormOp::kBias, RmsNormOp::kScale}) {
    node.expect_values(slot, node.width(RmsNormOp::kX));
  }
  node.expect_shape(RmsNormOp::kResidual, x.shape);
  node.expect_shape(RmsNormOp::kExtra, x.shape);
  std::vector<Dim> gate_shape = x.shape;
  gate_shape.back() = {1};
  node.expect_shape(RmsNormOp::kExtraGate, gate_shape);
  for (const size_t input : {RmsNormOp::kExtra, RmsNormOp::kExtraGate}) {
    require(!node.has_input(input) || node.has_input(input - 1),
            "expected an extra term only with a residual, and its gate only with it");
  }
  if (node.has_input(RmsNormOp::kResidual)) return {rounded_type(op.rounding, x), x};
  require(node.weight(RmsNormOp::kScale) == nullptr, "expected a scale only with a residual");
  return {rounded_type(op.rounding, x)};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<RmsNormOp>();
  const Tensor normed = Tensor::empty(DType::f32, args.outputs[0].shape);
  const int64_t count = normed.count();
  auto* y = normed.as<float>();
  std::copy_n(args.input(RmsNormOp::kX), count, y);
  const int64_t width = args.width(RmsNormOp::kX);
  if (const float* scale = args.weight(RmsNormOp::kScale)) {
    for (int64_t i = 0; i < count; ++i) y[i] *= scale[i % width];
  }
  if (const float* extra = args.input(RmsNormOp::kExtra)) {
    const float* gate = args.input(RmsNormOp::kExtraGate);
    for (int64_t i = 0; i < count; ++i) {
      y[i] += gate != nullptr ? times_sigmoid(extra[i], gate[i / width]) : extra[i];
    }
  }
  if (const float* residual = args.input(RmsNormOp::kResidual)) {
    for (int64_t i = 0; i < count; ++i) args.output(RmsNormOp::kSum)[i] = y[i] += residual[i];
  }
  for (int64_t first = 0; first < count; first += width) {
    const std::span row(y + first, width);
    if (op.input_format != Format::fp32) fake_quantize_row(op.input_format, row, op.input_amax);
    if (op.centred) {
      const auto mean = static_cast<float>(std::accumulate(row.begin(), row.end(), 0.0) / width);
      for (float& value : row) value -= mean;
    }
    normalize_row(row, args.weight(RmsNormOp::kGain), op.epsilon);
    if (const float* bias = args.weight(RmsNormOp::kBias)) {
      for (int64_t i = 0; i < width; ++i) row[i] += bias[i];
    }
  }
  write_rounded(op.rounding, normed, args.outputs[RmsNormOp::kNormed]);
}

}  // namespace

bool is_plain_rms_norm(const Node& node) {
  if (!node.is<RmsNormOp>()) return false;
  const auto op = node.as<RmsNormOp>();
  return !op.centred && op.input_format == Format::fp32 && !op.rounding.rounds() &&
         node.weights[RmsNormOp::kBias] == kAbsent && node.weights[RmsNormOp::kScale] == kAbsent;
}

void check_epsilon(float epsilon) {
  require(std::isfinite(epsilon) && epsilon >= 0,
          "epsilon: expected a finite number of at least 0, found {}", epsilon);
}

void normalize_row(std::span<float> x, const float* gain, float epsilon) {
  float squares = 0;
  for (const float value : x) squares += value * value;
  const float root = std::sqrt(squares / static_cast<float>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] / root * (gain != nullptr ? gain[i] : 1);
}

OpDefinition define_rms_norm() {
  return {.name = RmsNormOp::kName,
          .inputs = {{.name = "x"},
                     {.name = "residual", .optional = true},
                     {.name = "extra", .optional = true},
                     {"extra gate", InputKind::f32, true}},
          .weights = {{"gain"}, {"bias"}, {"scale"}},
          .outputs = 2,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
