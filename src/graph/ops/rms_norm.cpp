#include "graph/ops/rms_norm.h"

#include <algorithm>
#include <cmath>

#include "core/activation.h"
#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const ValueType& x = node.input(RmsNormOp::kX);
  check_epsilon(node.as<RmsNormOp>().epsilon);
  node.expect_values(RmsNormOp::kGain, node.width(RmsNormOp::kX));
  node.expect_shape(RmsNormOp::kResidual, x.shape);
  node.expect_shape(RmsNormOp::kExtra, x.shape);
  std::vector<Dim> gate_shape = x.shape;
  gate_shape.back() = {1};
  node.expect_shape(RmsNormOp::kExtraGate, gate_shape);
  for (const size_t input : {RmsNormOp::kExtra, RmsNormOp::kExtraGate}) {
    require(!node.has_input(input) || node.has_input(input - 1),
            "expected an extra term only with a residual, and its gate only with it");
  }
  if (node.has_input(RmsNormOp::kResidual)) return {x, x};
  return {x};
}

void reference(const ReferenceArgs& args) {
  const float epsilon = args.node.as<RmsNormOp>().epsilon;
  const int64_t count = args.outputs[0].count();
  float* y = args.output(RmsNormOp::kNormed);
  std::copy_n(args.input(RmsNormOp::kX), count, y);
  const int64_t width = args.width(RmsNormOp::kX);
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
    normalize_row(std::span(y + first, width), args.weight(RmsNormOp::kGain), epsilon);
  }
}

}  // namespace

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
          .weights = {{"gain"}},
          .outputs = 2,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
