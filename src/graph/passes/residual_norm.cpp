#include <utility>

#include "graph/edit.h"
#include "graph/ops/binary.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/sigmoid_gate.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

bool adds_equal_shapes(const Graph& graph, const Node* binary) {
  return binary != nullptr && binary->as<BinaryOp>().kind == BinaryOp::Kind::add &&
         binary->inputs[BinaryOp::kB] != kAbsent &&
         graph.values[binary->inputs[BinaryOp::kA]].type.shape ==
             graph.values[binary->inputs[BinaryOp::kB]].type.shape;
}

// The norm's inputs for this addition. A second term that is itself a sum is taken in too.
std::vector<ValueId> terms_of(const Graph& graph, const Dataflow& flow, const Node& add) {
  const ValueId first = add.inputs[BinaryOp::kA];
  const Node* inner = flow.private_producer<BinaryOp>(add.inputs[BinaryOp::kB]);
  if (!adds_equal_shapes(graph, inner)) return {first, add.inputs[BinaryOp::kB], kAbsent, kAbsent};
  const ValueId second = inner->inputs[BinaryOp::kA];
  const Node* gated = flow.private_producer<SigmoidGateOp>(inner->inputs[BinaryOp::kB]);
  if (gated == nullptr ||
      graph.values[gated->inputs[SigmoidGateOp::kGate]].type.shape.back() != Dim{1}) {
    return {first, second, inner->inputs[BinaryOp::kB], kAbsent};
  }
  return {first, second, gated->inputs[SigmoidGateOp::kX], gated->inputs[SigmoidGateOp::kGate]};
}

}  // namespace

void fuse_residual_norm(Graph& graph) {
  const Dataflow flow(graph);
  for (Node& norm : graph.nodes) {
    if (!norm.is<RmsNormOp>() || norm.inputs[RmsNormOp::kResidual] != kAbsent) continue;
    const ValueId sum = norm.inputs[RmsNormOp::kX];
    Node* add = flow.producer<BinaryOp>(sum);
    if (!adds_equal_shapes(graph, add)) continue;
    // The fused node takes the addition's place, since the sum may have users before the norm.
    Node fused = norm;
    fused.inputs = terms_of(graph, flow, *add);
    fused.outputs.push_back(sum);
    *add = std::move(fused);
    norm.outputs.clear();
  }
}

}  // namespace nybble
