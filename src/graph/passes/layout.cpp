#include <algorithm>
#include <map>
#include <ranges>

#include "graph/ops/reshape.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace nybble {
namespace {

ValueId repeat_linear(Rewriter& graph, const Node& linear, ValueId x) {
  return graph.node(linear.as<LinearOp>(), {x}, linear.weights)[0];
}

ValueId shorten_reshape(Rewriter& graph, const Node& reshape) {
  const ValueId root = graph.root(reshape.inputs[0]);
  std::vector<Dim> shape = shape_of(graph, reshape.outputs[0]);
  if (graph.type(root).shape == shape) return root;
  // A linear takes the shape itself, so that nothing stands between it and its user.
  const Node* linear = graph.producer<LinearOp>(root);
  if (linear != nullptr && graph.is_private(reshape.inputs[0]) && !shape.empty() &&
      shape.back() == graph.type(root).shape.back()) {
    shape.back() = graph.type(linear->inputs[0]).shape.back();
    const ValueId x = graph.root(linear->inputs[0]);
    return repeat_linear(graph, *linear,
                         graph.type(x).shape == shape ? x : graph.reshape(x, shape));
  }
  return root == reshape.inputs[0] ? kAbsent : root;
}

ValueId merge(Rewriter& graph, const Node& node) {
  if (node.is<ReshapeOp>()) return shorten_reshape(graph, node);
  if (!node.is<StridedOp>()) return kAbsent;
  const View view = merged(graph.graph(), graph.trace(view_of(node)));
  return is_whole(graph.graph(), view) ? view.base : copy_view(graph, view);
}

// For each value, whether anything but copies reads it or a reshape of it.
std::vector<bool> find_directly_read(const Graph& graph) {
  std::vector<bool> read(graph.values.size());
  for (const ValueId output : graph.outputs) read[output] = true;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.is<StridedOp>() || (node.is<ReshapeOp>() && !read[node.outputs[0]])) continue;
    for (const ValueId input : node.inputs) {
      if (input != kAbsent) read[input] = true;
    }
  }
  return read;
}

// A linear of rearranged rows is the rearranged linear of the rows.
ValueId sink_copy(Rewriter& graph, const Node& linear) {
  if (graph.source<StridedOp>(linear.inputs[0]) == nullptr) return kAbsent;
  const Dim inputs = graph.type(linear.inputs[0]).shape.back();
  const Dim outputs = graph.type(linear.outputs[0]).shape.back();
  View view = merged(graph.graph(), graph.trace(linear.inputs[0]));
  const Dim count = product(graph.type(view.base).shape);
  const std::optional<Dim> rows = quotient(count, inputs);
  if (!rows || !view.offset.empty() || view.axes.empty() || view.axes.back().stride != Dim{1} ||
      !quotient(product(view.shape()), count)) {
    return kAbsent;
  }
  for (Axis& axis : view.axes) {
    Dim& length = &axis == &view.axes.back() ? axis.size : axis.stride;
    const std::optional<Dim> whole_rows = quotient(length, inputs);
    if (!whole_rows) return kAbsent;
    length = *whole_rows * outputs;
  }
  view.base = repeat_linear(graph, linear, graph.reshape(view.base, {*rows, inputs}));
  return copy_view(graph, view);
}

}  // namespace

void merge_copies(Graph& graph) {
  Rewriter::apply(graph, merge);
  // The first round's reshapes follow copies that have gone.
  Rewriter::apply(graph, merge);
}

void sink_copies_below_linears(Graph& graph) {
  const std::vector<bool> directly_read = find_directly_read(graph);
  Rewriter::apply(graph, [&](Rewriter& rewriter, const Node& node) {
    return node.is<LinearOp>() && !directly_read[node.outputs[0]] ? sink_copy(rewriter, node)
                                                                  : kAbsent;
  });
}

void share_equal_nodes(Graph& graph) {
  std::map<std::pair<std::string, std::vector<ValueId>>, std::vector<const Node*>> seen;
  Rewriter::apply(graph, [&](Rewriter& /*rewriter*/, const Node& node) {
    if (!node.weights.empty()) return kAbsent;
    std::vector<const Node*>& alike = seen[{node.op, node.inputs}];
    const auto equal = std::ranges::find(alike, node.attributes, &Node::attributes);
    if (equal != alike.end()) return (*equal)->outputs[0];
    alike.push_back(&node);
    return kAbsent;
  });
}

}  // namespace nybble
