#include <utility>

#include "graph/edit.h"
#include "graph/ops/binary.h"
#include "graph/ops/rms_norm.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

bool adds_equal_shapes(const Graph& graph, const Node* binary) {
  return binary != nullptr && binary->as<BinaryOp>().kind == BinaryOp::Kind::add &&
         binary->inputs[BinaryOp::kB] != kAbsent &&
         graph.values[binary->inputs[BinaryOp::kA]].type.shape ==
             graph.values[binary->inputs[BinaryOp::kB]].type.shape;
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
    fused.inputs = add->inputs;
    fused.outputs.push_back(sum);
    *add = std::move(fused);
    norm.outputs.clear();
  }
}

}  // namespace nybble
