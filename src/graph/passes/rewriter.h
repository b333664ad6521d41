#pragma once

#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "graph/arrange.h"
#include "graph/ops/elementwise.h"

namespace nybble {

// Builds a graph anew, node by node, for passes that add nodes. The nodes that it hands out stay
// valid for the whole pass.
class Rewriter : public GraphBuilder {
 public:
  // Gives a value with the elements of the node's one output, in any shape, or kAbsent to keep the
  // node. The node's inputs have already been rewritten.
  using Rule = std::function<ValueId(Rewriter& graph, const Node& node)>;

  // Also removes what becomes dead. The values' float types may be stale until assign_precision.
  static void apply(Graph& graph, const Rule& rule);

  const Node* producer(ValueId value);
  template <class Op>
  const Node* producer(ValueId value) {
    const Node* node = producer(value);
    return node != nullptr && node->is<Op>() ? node : nullptr;
  }

  // The value that this one is a reshape of, or itself.
  ValueId root(ValueId value);
  template <class Op>
  const Node* source(ValueId value) {
    return producer<Op>(root(value));
  }
  int32_t uses(ValueId value) const { return uses_[value]; }
  // Whether the root's elements have no other user.
  bool is_private(ValueId value);

  // The same elements, followed back through as many copies as can be.
  View trace(ValueId value);
  View trace(View view);

  // The operands of a value that is `function` of two, or none. A number is kAbsent.
  std::optional<std::pair<ValueId, ValueId>> operands(ValueId value, Function function);
  // For `function` of a value and then a number. Sums and products may have either first.
  std::optional<std::pair<ValueId, float>> with_number(ValueId value, Function function);
  // The weight behind a constant whose shape, without leading ones, ends that of `x`; or kAbsent.
  WeightId constant_suffix(ValueId constant, ValueId x);

 private:
  void collect();

  std::deque<Node> nodes_;
  std::vector<const Node*> producers_;
  std::vector<int32_t> uses_;
};

}  // namespace nybble
