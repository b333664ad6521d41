#include "graph/edit.h"
#include "graph/ops/attention.h"
#include "graph/ops/concat.h"
#include "graph/ops/reshape.h"
#include "graph/ops/rms_norm.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

// Walks back from the queries or the keys, through views, towards their projection.
class Trail {
 public:
  Trail(const Graph& graph, const Dataflow& flow, ValueId start)
      : graph_(&graph), flow_(&flow), at_(start), shape_(&graph.values[start].type.shape) {}

  // Steps over the next node and returns it, if it is an Op on [tokens, heads, head_size].
  template <class Op>
  const Node* step_over(int64_t head_size) {
    ValueId value = at_;
    while (const Node* view = flow_->producer<ReshapeOp>(value)) value = view->inputs[0];
    const Node* node = flow_->producer<Op>(value);
    if (node == nullptr) return nullptr;
    const std::vector<Dim>& shape = graph_->values[value].type.shape;
    if (shape.size() != 3 || shape[0] != (*shape_)[0] || shape[2] != Dim{head_size}) return nullptr;
    at_ = node->inputs[0];
    return node;
  }

  // Where the trail has arrived, in the shape that it began with, or kAbsent.
  ValueId source() const {
    ValueId value = at_;
    while (graph_->values[value].type.shape != *shape_) {
      const Node* view = flow_->producer<ReshapeOp>(value);
      if (view == nullptr) return kAbsent;
      value = view->inputs[0];
    }
    return value;
  }

 private:
  const Graph* graph_;
  const Dataflow* flow_;
  ValueId at_;
  const std::vector<Dim>* shape_;
};

bool same_rotation(const Node* a, const Node* b, ValueId positions) {
  return a != nullptr && b != nullptr && a->weights == b->weights &&
         a->attributes == b->attributes && a->inputs[RopeOp::kPositions] == positions &&
         b->inputs[RopeOp::kPositions] == positions;
}

bool is_plain_norm(const Node* norm) {
  return norm != nullptr && norm->inputs[RmsNormOp::kResidual] == kAbsent &&
         norm->weights[RmsNormOp::kGain] != kAbsent && is_plain_rms_norm(*norm);
}

void fold(const Graph& graph, const Dataflow& flow, Node& attention, Node& concat) {
  auto op = attention.as<AttentionOp>();
  const auto holds_heads = [&](size_t part, int64_t heads) {
    return graph.values[concat.inputs[part]].type.shape[1] == Dim{heads * op.head_size};
  };
  if (concat.inputs.size() < 2 || !holds_heads(0, op.heads) || !holds_heads(1, op.kv_heads)) return;

  Trail query(graph, flow, concat.inputs[0]);
  Trail key(graph, flow, concat.inputs[1]);
  std::vector<WeightId> weights = attention.weights;
  const auto fold_so_far = [&] {
    if (query.source() == kAbsent || key.source() == kAbsent) return;
    concat.inputs[0] = query.source();
    concat.inputs[1] = key.source();
    attention.weights = weights;
    attention.attributes = to_attributes(op);
  };

  const Node* query_rope = query.step_over<RopeOp>(op.head_size);
  const Node* key_rope = key.step_over<RopeOp>(op.head_size);
  if (query_rope != nullptr || key_rope != nullptr) {
    if (!same_rotation(query_rope, key_rope, attention.inputs[AttentionOp::kPositions])) return;
    op.rope = query_rope->as<RopeOp>();
    weights[AttentionOp::kFrequencies] = query_rope->weights[RopeOp::kFrequencies];
    fold_so_far();
  }

  const Node* query_norm = query.step_over<RmsNormOp>(op.head_size);
  const Node* key_norm = key.step_over<RmsNormOp>(op.head_size);
  if (is_plain_norm(query_norm) && is_plain_norm(key_norm) &&
      query_norm->attributes == key_norm->attributes) {
    op.norm_epsilon = query_norm->as<RmsNormOp>().epsilon;
    weights[AttentionOp::kQueryGain] = query_norm->weights[RmsNormOp::kGain];
    weights[AttentionOp::kKeyGain] = key_norm->weights[RmsNormOp::kGain];
    fold_so_far();
  }
}

}  // namespace

void fold_attention_prologue(Graph& graph) {
  const Dataflow flow(graph);
  for (Node& node : graph.nodes) {
    if (!node.is<AttentionOp>() || node.weights[AttentionOp::kQueryGain] != kAbsent ||
        node.weights[AttentionOp::kFrequencies] != kAbsent) {
      continue;
    }
    if (Node* concat = flow.private_producer<ConcatOp>(node.inputs[AttentionOp::kQkv])) {
      fold(graph, flow, node, *concat);
    }
  }
}

}  // namespace nybble
