#include <utility>

#include "graph/edit.h"
#include "graph/ops/activate.h"
#include "graph/ops/linear.h"
#include "graph/passes/passes.h"
#include "graph/weights.h"

namespace nybble {
namespace {

// The linear that makes `value` for one user, if its epilogue is still free.
const Node* plain_linear(const Dataflow& flow, ValueId value) {
  const Node* linear = flow.private_producer<LinearOp>(value);
  const bool plain = linear != nullptr && linear->weights[LinearOp::kGate] == kAbsent &&
                     linear->as<LinearOp>().activation == Activation::none;
  return plain ? linear : nullptr;
}

bool can_pair(const Graph& graph, const Node& gate, const Node* up) {
  return up != nullptr && up->inputs == gate.inputs && up->attributes == gate.attributes &&
         graph.weights[up->weights[LinearOp::kUp]].encoding ==
             graph.weights[gate.weights[LinearOp::kUp]].encoding;
}

}  // namespace

void fuse_linear_activation(Graph& graph) {
  const Dataflow flow(graph);
  for (Node& node : graph.nodes) {
    if (!node.is<ActivateOp>()) continue;
    const Node* first = plain_linear(flow, node.inputs[ActivateOp::kX]);
    if (first == nullptr) continue;
    Node fused = *first;
    if (node.inputs[ActivateOp::kUp] != kAbsent) {
      const Node* up = plain_linear(flow, node.inputs[ActivateOp::kUp]);
      if (!can_pair(graph, *first, up)) continue;
      fused.name = joint_name(first->name, up->name);
      fused.weights = up->weights;
      fused.weights[LinearOp::kGate] = first->weights[LinearOp::kUp];
      fused.weights[LinearOp::kGateBias] = first->weights[LinearOp::kUpBias];
    }
    auto op = fused.as<LinearOp>();
    op.activation = node.as<ActivateOp>().activation;
    fused.attributes = to_attributes(op);
    fused.outputs = node.outputs;
    node = std::move(fused);
  }
}

}  // namespace nybble
