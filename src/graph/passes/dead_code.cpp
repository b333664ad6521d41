#include <algorithm>
#include <ranges>
#include <utility>

#include "graph/edit.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

void remove_dead_nodes(Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  const auto is_dead = [&](const Node& node) {
    return std::ranges::none_of(node.outputs, [&](ValueId id) -> bool { return needed[id]; });
  };
  for (const ValueId output : graph.outputs) needed[output] = true;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (is_dead(node)) continue;
    for (const ValueId input : node.inputs) {
      if (input != kAbsent) needed[input] = true;
    }
  }
  std::erase_if(graph.nodes, is_dead);
}

// Also leaves the weights in the order of their first use.
void remove_unused_weights(Graph& graph) {
  std::vector<Weight> old_weights = std::exchange(graph.weights, {});
  std::vector<WeightId> new_ids(old_weights.size(), kAbsent);
  for (Node& node : graph.nodes) {
    for (WeightId& id : node.weights) {
      if (id == kAbsent) continue;
      if (new_ids[id] == kAbsent) new_ids[id] = add_weight(graph, std::move(old_weights[id]));
      id = new_ids[id];
    }
  }
}

}  // namespace

void remove_dead_code(Graph& graph) {
  remove_dead_nodes(graph);
  remove_unused_weights(graph);
}

}  // namespace nybble
