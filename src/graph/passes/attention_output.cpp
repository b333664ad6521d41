#include <utility>

#include "graph/edit.h"
#include "graph/ops/attention.h"
#include "graph/ops/quantize.h"
#include "graph/passes/passes.h"

namespace nybble {

void fuse_attention_output(Graph& graph) {
  const Dataflow flow(graph);
  for (Node& node : graph.nodes) {
    if (!node.is<QuantizeOp>()) continue;
    Node* attention = flow.private_producer<AttentionOp>(node.inputs[0]);
    if (attention == nullptr) continue;
    auto op = attention->as<AttentionOp>();
    if (op.rounds_output()) continue;
    op.output_format = node.as<QuantizeOp>().format;
    op.output_amax = node.as<QuantizeOp>().amax;
    if (!op.can_round_output()) continue;
    attention->attributes = to_attributes(op);
    attention->outputs = std::exchange(node.outputs, {});
  }
}

}  // namespace nybble
