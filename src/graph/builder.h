#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "graph/ops/activate.h"
#include "graph/ops/attention.h"
#include "graph/ops/binary.h"
#include "graph/ops/linear.h"
#include "graph/ops/moe.h"
#include "graph/ops/quantize.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/rope.h"

namespace nybble {

struct LinearWeights {
  WeightId up = kAbsent;
  WeightId gate = kAbsent;
  WeightId up_bias = kAbsent;
  WeightId gate_bias = kAbsent;
};

// An expert bias may have any [matrices, rows] that multiply to the number of experts.
struct MoeWeights {
  WeightId up = kAbsent;
  WeightId gate = kAbsent;
  WeightId up_bias = kAbsent;
  WeightId gate_bias = kAbsent;
  WeightId down = kAbsent;
  WeightId down_bias = kAbsent;
  WeightId choice_bias = kAbsent;
};

// The inputs of AttentionOp and RecurrentOp that describe a step's batch.
struct RaggedBatch {
  ValueId positions = kAbsent;
  ValueId row_sequences = kAbsent;
  ValueId spans = kAbsent;
  ValueId page_table = kAbsent;
  ValueId window_page_table = kAbsent;  // If given, for the layers that have a window.
  ValueId state_slots = kAbsent;        // RecurrentOp's `slots`.
};

// Builds a graph and checks each node as it is added; graph/ops says what the ops compute. Write
// the plain form: passes fuse it and choose the precision. A fixed size is written {n}.
class GraphBuilder {
 public:
  // A size that is given when the graph runs. Symbols are numbered in the order of first use.
  Dim symbol(const std::string& name, int64_t most = INT64_MAX);
  Dim sum(const std::vector<Dim>& terms);  // Takes a symbol of its own if it must.
  ValueId input(std::string name, DType dtype, std::vector<Dim> shape);
  void output(ValueId value, std::string name = {});
  // Equal weights get one id, so a tied weight is held once. See graph/weights.h.
  WeightId weight(Weight weight);

  // Names the nodes that follow and have no weight to be named after: "model.layers.3".
  void set_scope(std::string scope);
  // Valid until the next call that adds to the graph.
  const ValueType& type(ValueId value) const;
  const Graph& graph() const { return graph_; }

  ValueId activate(ValueId x, Activation activation, ValueId up = kAbsent);
  ValueId attention(ValueId qkv, const RaggedBatch& batch, const AttentionOp& op,
                    WeightId sinks = kAbsent);
  ValueId binary(BinaryOp::Kind kind, ValueId a, ValueId b);
  ValueId binary_constant(BinaryOp::Kind kind, ValueId a, WeightId constant);
  ValueId add(ValueId a, ValueId b) { return binary(BinaryOp::Kind::add, a, b); }
  ValueId cast(ValueId x, DType dtype);
  ValueId concat(std::vector<ValueId> parts, int32_t inner_axes = 0);
  ValueId embedding(ValueId ids, WeightId table, DType dtype = DType::bf16);
  ValueId feed_tokens(ValueId ids, ValueId sampled);
  ValueId head_linear(ValueId x, WeightId matrices, bool transposed);
  // A gate and an up projection in different encodings are widened to one, with a warning.
  ValueId linear(ValueId x, const LinearWeights& weights, const LinearOp& op = {});
  ValueId moe(ValueId x, ValueId router_logits, const MoeWeights& weights, const MoeOp& op);
  ValueId quantize(ValueId x, const QuantizeOp& op);
  ValueId reshape(ValueId x, const std::vector<Dim>& shape);  // One size may be {-1}.
  ValueId rms_norm(ValueId x, WeightId gain, float epsilon);
  ValueId rope(ValueId x, ValueId positions, WeightId frequencies, const RopeOp& op = {});
  ValueId sample(ValueId logits, ValueId settings);
  ValueId sigmoid_gate(ValueId x, ValueId gate);
  ValueId take_rows(ValueId x, ValueId rows);

  // Any op, fused forms included. Optional positions at the end may be left out.
  template <class Op>
  std::vector<ValueId> node(const Op& op, std::vector<ValueId> inputs,
                            std::vector<WeightId> weights = {}) {
    return append(Op::kName, to_attributes(op), std::move(inputs), std::move(weights));
  }

  // Leaves the builder empty.
  Graph finish();

 protected:
  Graph graph_;

 private:
  std::vector<ValueId> append(const char* op_name, Attributes attributes,
                              std::vector<ValueId> inputs, std::vector<WeightId> weights);
  void unify(WeightId& up, WeightId& gate);

  std::string scope_;
  std::unordered_multimap<std::string, WeightId> weights_by_name_;
};

}  // namespace nybble
