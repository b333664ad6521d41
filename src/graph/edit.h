#pragma once

// What the builder and the passes need to change a graph.

#include <cstdint>
#include <utility>
#include <vector>

#include "graph/graph.h"

namespace nybble {

inline ValueId add_value(Graph& graph, Value value) {
  graph.values.push_back(std::move(value));
  return static_cast<ValueId>(graph.values.size() - 1);
}

inline WeightId add_weight(Graph& graph, Weight weight) {
  graph.weights.push_back(std::move(weight));
  return static_cast<WeightId>(graph.weights.size() - 1);
}

// Which node makes each value, and how often it is used. Nodes may be changed in place meanwhile,
// but not added or removed.
class Dataflow {
 public:
  explicit Dataflow(Graph& graph) : producers_(graph.values.size()), uses_(graph.values.size()) {
    for (Node& node : graph.nodes) {
      for (const ValueId output : node.outputs) producers_[output] = &node;
      for (const ValueId input : node.inputs) {
        if (input != kAbsent) ++uses_[input];
      }
    }
    for (const ValueId output : graph.outputs) ++uses_[output];
  }

  // The node that makes `value`, if it is an Op.
  template <class Op>
  Node* producer(ValueId value) const {
    Node* node = producers_[value];
    return node != nullptr && node->is<Op>() ? node : nullptr;
  }

  // The same, if `value` also has just one use.
  template <class Op>
  Node* private_producer(ValueId value) const {
    return uses_[value] == 1 ? producer<Op>(value) : nullptr;
  }

 private:
  std::vector<Node*> producers_;
  std::vector<int32_t> uses_;
};

}  // namespace nybble
