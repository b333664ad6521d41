#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "graph/weights.h"

namespace nybble {

// Adds nodes to a graph that compute only some features of a value, from only the weights that
// those need. A value's features are all its axes but the first, flattened.
class Slicer {
 public:
  // Takes the graph's nodes out of it. The caller puts back those that it keeps, in their order.
  explicit Slicer(Graph& graph);

  const std::vector<Node>& whole_nodes() const { return whole_nodes_; }
  const Node* producer(ValueId whole) const { return producers_[whole]; }
  int64_t width(ValueId value) const;

  // The runs are in rising order.
  ValueId slice(ValueId whole, const Runs& features);
  // Gives the node a new output.
  ValueId append(Node node);
  // The same runs of each `period` values of the weight in `slot`, if there is one.
  void slice_weight(Node& node, size_t slot, const Runs& runs, int64_t period = 0);
  // Of each matrix.
  void slice_rows(Node& node, size_t slot, const Runs& rows);
  void slice_matrices(Node& node, size_t slot, Run matrices);

 private:
  void slice_attention(Node& node, Run features);
  void slice_recurrent(Node& node, Run features);
  void slice_concat(Node& node, const Runs& features);
  void slice_head_linear(Node& node, Run features);
  void slice_elementwise(Node& node, const Runs& features);

  Graph& graph_;
  std::vector<Node> whole_nodes_;
  std::vector<const Node*> producers_;
};

}  // namespace nybble
