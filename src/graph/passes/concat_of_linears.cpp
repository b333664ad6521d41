#include <algorithm>
#include <utility>

#include "graph/edit.h"
#include "graph/ops/concat.h"
#include "graph/ops/linear.h"
#include "graph/passes/passes.h"
#include "graph/weights.h"

namespace nybble {
namespace {

bool can_join(const Graph& graph, const Node* linear, const Node* first) {
  if (linear == nullptr || linear->weights[LinearOp::kGate] != kAbsent ||
      linear->inputs != first->inputs || linear->attributes != first->attributes) {
    return false;
  }
  const Weight& a = graph.weights[linear->weights[LinearOp::kUp]];
  const Weight& b = graph.weights[first->weights[LinearOp::kUp]];
  if (a.encoding != b.encoding || a.format != b.format) return false;
  const WeightId bias = linear->weights[LinearOp::kUpBias];
  if ((bias == kAbsent) != (first->weights[LinearOp::kUpBias] == kAbsent)) return false;
  return bias == kAbsent ||
         (graph.weights[bias].columns == a.rows && !is_quantized(graph.weights[bias].encoding));
}

std::vector<const Weight*> weights_at(const Graph& graph, std::span<const Node* const> linears,
                                      size_t slot) {
  std::vector<const Weight*> weights;
  for (const Node* linear : linears) weights.push_back(&graph.weights[linear->weights[slot]]);
  return weights;
}

}  // namespace

bool can_join_linears(const Graph& graph, std::span<const Node* const> linears) {
  return std::ranges::all_of(linears,
                             [&](const Node* each) { return can_join(graph, each, linears[0]); });
}

void fuse_concat_of_linears(Graph& graph) {
  const Dataflow flow(graph);
  for (Node& node : graph.nodes) {
    if (!node.is<ConcatOp>() || node.as<ConcatOp>().inner_axes != 0) continue;
    std::vector<const Node*> linears(node.inputs.size());
    std::ranges::transform(node.inputs, linears.begin(),
                           [&](ValueId part) { return flow.private_producer<LinearOp>(part); });
    if (!can_join_linears(graph, linears)) continue;
    Node fused = *linears[0];
    for (size_t i = 1; i < linears.size(); ++i)
      fused.name = joint_name(fused.name, linears[i]->name);
    fused.outputs = node.outputs;
    fused.weights[LinearOp::kUp] =
        add_weight(graph, join_rows(weights_at(graph, linears, LinearOp::kUp)));
    if (fused.weights[LinearOp::kUpBias] != kAbsent) {
      fused.weights[LinearOp::kUpBias] =
          add_weight(graph, join_vectors(weights_at(graph, linears, LinearOp::kUpBias)));
    }
    node = std::move(fused);
  }
}

}  // namespace nybble
