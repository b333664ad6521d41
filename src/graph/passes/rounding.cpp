#include <algorithm>
#include <utility>

#include "graph/edit.h"
#include "graph/ops/dense_attention.h"
#include "graph/ops/linear.h"
#include "graph/ops/quantize.h"
#include "graph/ops/rms_norm.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

// A node with some of its op's fields changed.
template <class Op, class Edit>
Node edited(Node node, const Edit& edit) {
  auto op = node.as<Op>();
  edit(op);
  node.attributes = to_attributes(op);
  return node;
}

void round_in_norms(Graph& graph, const CanRun& can_run) {
  const Dataflow flow(graph);
  for (Node& norm : graph.nodes) {
    if (!norm.is<RmsNormOp>() || norm.inputs[RmsNormOp::kResidual] != kAbsent) continue;
    const Node* quantize = flow.private_producer<QuantizeOp>(norm.inputs[RmsNormOp::kX]);
    if (quantize == nullptr) continue;
    Node fused = edited<RmsNormOp>(norm, [&](RmsNormOp& op) {
      op.input_format = quantize->as<QuantizeOp>().format;
      op.input_amax = quantize->as<QuantizeOp>().amax;
    });
    fused.inputs[RmsNormOp::kX] = quantize->inputs[0];
    if (can_run(fused)) norm = std::move(fused);
  }
}

void pass_codes(Graph& graph, const CanRun& can_run) {
  std::vector<std::vector<Node*>> users(graph.values.size());
  for (Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kAbsent) users[input].push_back(&node);
    }
  }
  for (Node& node : graph.nodes) {
    if (!node.is<QuantizeOp>()) continue;
    const auto quantize = node.as<QuantizeOp>();
    const ValueId rounded = node.outputs[0];
    DType& dtype = graph.values[rounded].type.dtype;
    if (quantize.format != Format::fp8 || quantize.amax == 0 || dtype != DType::bf16 ||
        std::ranges::count(graph.outputs, rounded) != 0 ||
        !std::ranges::all_of(users[rounded], &Node::is<LinearOp>)) {
      continue;
    }
    std::vector<Node> changed{edited<QuantizeOp>(node, [](QuantizeOp& op) { op.codes = true; })};
    for (const Node* user : users[rounded]) {
      changed.push_back(
          edited<LinearOp>(*user, [&](LinearOp& op) { op.input_amax = quantize.amax; }));
    }
    dtype = DType::u8;
    if (!std::ranges::all_of(changed, can_run)) {
      dtype = DType::bf16;
      continue;
    }
    node = changed[0];
    for (size_t i = 1; i < changed.size(); ++i) *users[rounded][i - 1] = changed[i];
  }
}

template <class Op>
void round_in_producers(Graph& graph, const CanRun& can_run) {
  const Dataflow flow(graph);
  for (Node& node : graph.nodes) {
    if (!node.is<QuantizeOp>() || node.outputs.empty()) continue;
    Node* producer = flow.private_producer<Op>(node.inputs[0]);
    if (producer == nullptr || producer->outputs[0] != node.inputs[0] ||
        producer->as<Op>().rounding.rounds()) {
      continue;
    }
    const auto quantize = node.as<QuantizeOp>();
    Node fused = edited<Op>(
        *producer, [&](Op& op) { op.rounding = {quantize.format, quantize.amax, quantize.codes}; });
    fused.outputs[0] = node.outputs[0];
    if (!can_run(fused)) continue;
    *producer = std::move(fused);
    node.outputs.clear();
  }
}

}  // namespace

void fuse_rounding(Graph& graph, const CanRun& can_run) {
  round_in_norms(graph, can_run);
  remove_dead_code(graph);
  fuse_residual_norm(graph);
  remove_dead_code(graph);
  pass_codes(graph, can_run);
  round_in_producers<RmsNormOp>(graph, can_run);
  round_in_producers<DenseAttentionOp>(graph, can_run);
  round_in_producers<LinearOp>(graph, can_run);
  remove_dead_code(graph);
}

}  // namespace nybble
