#include <array>
#include <optional>

#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"
#include "graph/weights.h"

namespace nybble {
namespace {

// If a value is one half of each row of `whole`, the first column of that half.
std::optional<int64_t> find_half(Rewriter& graph, ValueId value, ValueId whole) {
  const std::vector<Dim> shape = shape_of(graph, whole);
  const Dim half{shape.back().factor / 2};
  const Dim rows = product(std::span(shape).first(shape.size() - 1));
  const View found = merged(graph.graph(), graph.trace(value));
  for (const int64_t first : {int64_t{0}, half.factor}) {
    if (found == merged(graph.graph(), {whole, {{rows, shape.back()}, {half, {1}}}, {{first}}}))
      return first;
  }
  return std::nullopt;
}

// The rows of a linear's matrix, and the values of its bias, for `count` outputs from `first` on.
std::array<WeightId, 2> weights_from(Rewriter& graph, const Node& linear, int64_t first,
                                     int64_t count) {
  const std::vector<Weight>& weights = graph.graph().weights;
  const WeightId matrix =
      graph.weight(select_rows(weights[linear.weights[LinearOp::kUp]], first, count));
  if (linear.weights[LinearOp::kUpBias] == kAbsent) return {matrix, kAbsent};
  Weight bias = weights[linear.weights[LinearOp::kUpBias]];
  bias.columns = count;
  bias.slices[0].first_column += first;
  return {matrix, graph.weight(bias)};
}

ValueId split(Rewriter& graph, const Node& node) {
  if (!node.is<ActivateOp>() || node.inputs[ActivateOp::kUp] == kAbsent) return kAbsent;
  const ValueId whole = graph.trace(node.inputs[ActivateOp::kX]).base;
  const Node* linear = graph.producer<LinearOp>(whole);
  if (linear == nullptr || graph.uses(whole) != 2 || linear->weights[LinearOp::kGate] != kAbsent ||
      linear->as<LinearOp>().activation != Activation::none) {
    return kAbsent;
  }
  const int64_t width = graph.type(whole).shape.back().factor;
  if (const WeightId id = linear->weights[LinearOp::kUpBias]; id != kAbsent) {
    const Weight& bias = graph.graph().weights[id];
    if (bias.columns != width || is_quantized(bias.encoding)) return kAbsent;
  }
  const std::optional<int64_t> first_gate = find_half(graph, node.inputs[ActivateOp::kX], whole);
  const std::optional<int64_t> first_up = find_half(graph, node.inputs[ActivateOp::kUp], whole);
  if (!first_gate || !first_up) return kAbsent;
  const auto [gate, gate_bias] = weights_from(graph, *linear, *first_gate, width / 2);
  const auto [up, up_bias] = weights_from(graph, *linear, *first_up, width / 2);
  return graph.linear(linear->inputs[LinearOp::kX], {up, gate, up_bias, gate_bias},
                      {.activation = node.as<ActivateOp>().activation});
}

}  // namespace

void split_joint_gates(Graph& graph) { Rewriter::apply(graph, split); }

}  // namespace nybble
