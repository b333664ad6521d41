#include "graph/passes/rewriter.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "graph/ops/constant.h"
#include "graph/ops/reshape.h"
#include "graph/passes/passes.h"

namespace nybble {

void Rewriter::apply(Graph& graph, const Rule& rule) {
  std::vector<Node> old_nodes = std::exchange(graph.nodes, {});
  Rewriter self;
  self.graph_ = std::move(graph);
  self.uses_.resize(self.graph_.values.size());
  std::vector<ValueId> current(self.graph_.values.size());
  std::iota(current.begin(), current.end(), 0);
  for (const ValueId output : self.graph_.outputs) ++self.uses_[output];
  for (const Node& node : old_nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kAbsent) ++self.uses_[input];
    }
  }

  for (Node& old : old_nodes) {
    for (ValueId& input : old.inputs) input = input == kAbsent ? kAbsent : current[input];
    self.collect();
    self.graph_.nodes.push_back(std::move(old));
    self.collect();
    Node& node = self.nodes_.back();
    const ValueId output = node.outputs[0];
    const size_t dot = node.name.rfind('.');
    self.set_scope(dot == std::string::npos ? "" : node.name.substr(0, dot));
    const size_t first_new = self.graph_.values.size();
    ValueId result = node.outputs.size() == 1 ? rule(self, node) : kAbsent;
    if (result == kAbsent) continue;

    const std::vector<Dim> shape = shape_of(self, output);
    if (self.type(result).shape != shape) result = self.reshape(result, shape);
    self.collect();
    self.uses_[result] += self.uses_[output] - (std::cmp_less(result, first_new) ? 0 : 1);
    current[output] = result;
    // An output of the graph lives on as a view, with its name and its declared type.
    self.graph_.nodes.push_back({.op = ReshapeOp::kName,
                                 .name = node.name,
                                 .attributes = to_attributes(ReshapeOp::to(shape)),
                                 .inputs = {result},
                                 .outputs = std::exchange(node.outputs, {})});
  }
  self.collect();
  graph = self.finish();
  std::ranges::move(self.nodes_, std::back_inserter(graph.nodes));
  remove_dead_code(graph);
}

// Takes in the nodes that the builder has added.
void Rewriter::collect() {
  producers_.resize(graph_.values.size());
  uses_.resize(graph_.values.size(), 1);
  for (Node& added : std::exchange(graph_.nodes, {})) {
    const Node& node = nodes_.emplace_back(std::move(added));
    for (const ValueId output : node.outputs) producers_[output] = &node;
  }
}

const Node* Rewriter::producer(ValueId value) {
  collect();
  return value == kAbsent ? nullptr : producers_[value];
}

ValueId Rewriter::root(ValueId value) {
  while (const Node* view = producer<ReshapeOp>(value)) value = view->inputs[0];
  return value;
}

bool Rewriter::is_private(ValueId value) {
  const Node* view = producer<ReshapeOp>(value);
  return uses_[value] == 1 && (view == nullptr || is_private(view->inputs[0]));
}

View Rewriter::trace(ValueId value) { return trace(whole_view(value, type(value).shape)); }

View Rewriter::trace(View view) {
  view.base = root(view.base);
  while (const Node* copy = producer<StridedOp>(view.base)) {
    const std::optional<View> further = compose(graph_, view_of(*copy), view);
    if (!further || merged(graph_, *further).axes.size() > Walk::kMostAxes) break;
    view = *further;
    view.base = root(view.base);
  }
  return view;
}

std::optional<std::pair<ValueId, ValueId>> Rewriter::operands(ValueId value, Function function) {
  const Node* node = producer<ElementwiseOp>(value);
  if (node == nullptr || node->as<ElementwiseOp>().function != function) return std::nullopt;
  return std::pair(node->inputs[ElementwiseOp::kA], node->inputs[ElementwiseOp::kB]);
}

std::optional<std::pair<ValueId, float>> Rewriter::with_number(ValueId value, Function function) {
  const auto both = operands(value, function);
  if (!both) return std::nullopt;
  const auto op = producer(value)->as<ElementwiseOp>();
  if (both->second == kAbsent) return std::pair(both->first, op.b);
  const bool commutes = function == Function::add || function == Function::multiply;
  if (both->first == kAbsent && commutes) return std::pair(both->second, op.a);
  return std::nullopt;
}

WeightId Rewriter::constant_suffix(ValueId constant, ValueId x) {
  const Node* node = source<ConstantOp>(constant);
  if (node == nullptr || x == kAbsent) return kAbsent;
  std::span<const Dim> shape = type(constant).shape;
  const std::span<const Dim> whole = type(x).shape;
  if (shape.size() > whole.size()) return kAbsent;
  while (!shape.empty() && shape.front() == Dim{1}) shape = shape.subspan(1);
  return std::ranges::equal(shape, whole.last(shape.size())) ? node->weights[0] : kAbsent;
}

}  // namespace nybble
