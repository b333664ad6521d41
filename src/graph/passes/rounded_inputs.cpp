#include <optional>

#include "graph/edit.h"
#include "graph/ops/attention.h"
#include "graph/ops/cast.h"
#include "graph/ops/linear.h"
#include "graph/ops/moe.h"
#include "graph/ops/quantize.h"
#include "graph/ops/reshape.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

// What last rounded the rows of `value`.
std::optional<QuantizeOp> rounding_of(const Graph& graph, const Dataflow& flow, ValueId value) {
  const auto width = [&](ValueId id) -> std::optional<Dim> {
    const std::vector<Dim>& shape = graph.values[id].type.shape;
    return shape.empty() ? std::nullopt : std::optional(shape.back());
  };
  while (true) {
    if (const Node* node = flow.producer<QuantizeOp>(value)) return node->as<QuantizeOp>();
    if (const Node* node = flow.producer<AttentionOp>(value)) {
      const auto op = node->as<AttentionOp>();
      return QuantizeOp{op.output_format, op.output_amax};
    }
    const Node* move = flow.producer<CastOp>(value);
    if (move == nullptr) move = flow.producer<ReshapeOp>(value);
    if (move == nullptr || width(move->inputs[0]) != width(value)) return std::nullopt;
    value = move->inputs[0];
  }
}

template <class Op>
void mark(const Graph& graph, const Dataflow& flow, Node& node) {
  if (!node.is<Op>()) return;
  const std::optional<QuantizeOp> rounding = rounding_of(graph, flow, node.inputs[Op::kX]);
  if (!rounding) return;
  auto op = node.as<Op>();
  op.x_format = rounding->format;
  op.x_amax = rounding->amax;
  node.attributes = to_attributes(op);
}

}  // namespace

void mark_rounded_inputs(Graph& graph) {
  const Dataflow flow(graph);
  for (Node& node : graph.nodes) {
    mark<LinearOp>(graph, flow, node);
    mark<MoeOp>(graph, flow, node);
  }
}

}  // namespace nybble
