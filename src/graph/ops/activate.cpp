#include "graph/ops/activate.h"

#include "core/activation.h"
#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  check_activation(node.as<ActivateOp>().activation, node.has_input(ActivateOp::kUp));
  node.expect_shape(ActivateOp::kUp, node.input(ActivateOp::kX).shape);
  return {node.input(ActivateOp::kX)};
}

void reference(const ReferenceArgs& args) {
  const Activation activation = args.node.as<ActivateOp>().activation;
  const float* x = args.input(ActivateOp::kX);
  const float* up = args.input(ActivateOp::kUp);
  for (int64_t i = 0, count = args.outputs[0].count(); i < count; ++i) {
    args.output()[i] =
        up != nullptr ? activate_gated(activation, x[i], up[i]) : activate(activation, x[i]);
  }
}

}  // namespace

void check_activation(Activation activation, bool gated) {
  require(activation <= Activation::relu, "unknown activation {}", static_cast<int>(activation));
  require(gated || activation != Activation::clamped_swiglu, "clamped_swiglu needs a gate");
}

OpDefinition define_activate() {
  return {.name = ActivateOp::kName,
          .inputs = {{.name = "x"}, {.name = "up", .optional = true}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
