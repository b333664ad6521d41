#include "graph/ops/sigmoid_gate.h"

#include "core/activation.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const ValueType& x = node.input(SigmoidGateOp::kX);
  std::vector<Dim> expected = x.shape;
  if (node.width(SigmoidGateOp::kX) > 1 && node.width(SigmoidGateOp::kGate) == 1) {
    expected.back() = {1};
  }
  node.expect_shape(SigmoidGateOp::kGate, expected);
  return {x};
}

void reference(const ReferenceArgs& args) {
  const int64_t run = args.width(SigmoidGateOp::kX) / args.width(SigmoidGateOp::kGate);
  for (int64_t i = 0, count = args.outputs[0].count(); i < count; ++i) {
    args.output()[i] =
        times_sigmoid(args.input(SigmoidGateOp::kX)[i], args.input(SigmoidGateOp::kGate)[i / run]);
  }
}

}  // namespace

OpDefinition define_sigmoid_gate() {
  return {.name = SigmoidGateOp::kName,
          .inputs = {{"x"}, {"gate", InputKind::any_float}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
