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

// A layer norm takes in a term's product with a constant row, as a layer scale is written.
void absorb_scale(const Graph& graph, const Dataflow& flow, Node& norm) {
  if (!norm.as<RmsNormOp>().centred || norm.inputs[RmsNormOp::kExtra] != kAbsent) return;
  for (const size_t term : {RmsNormOp::kResidual, RmsNormOp::kX}) {
    const Node* product = flow.private_producer<BinaryOp>(norm.inputs[term]);
    const WeightId scale = product == nullptr ? kAbsent : product->weights[BinaryOp::kConstant];
    if (scale == kAbsent || product->as<BinaryOp>().kind != BinaryOp::Kind::multiply) continue;
    const Weight& row = graph.weights[scale];
    if (Dim{row.matrices * row.rows * row.columns} !=
        graph.values[norm.inputs[term]].type.shape.back())
      continue;
    std::swap(norm.inputs[term], norm.inputs[RmsNormOp::kX]);
    norm.inputs[RmsNormOp::kX] = product->inputs[BinaryOp::kA];
    norm.weights[RmsNormOp::kScale] = scale;
    return;
  }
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
    absorb_scale(graph, flow, fused);
    fused.outputs.push_back(sum);
    *add = std::move(fused);
    norm.outputs.clear();
  }
}

}  // namespace nybble
