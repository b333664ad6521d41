#include <algorithm>
#include <cmath>
#include <optional>

#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace nybble {
namespace {

// A score of this or less stands for minus infinity.
constexpr float kHidden = -1e9F;

// Steps back over products and quotients with numbers, and gathers them into `scale`.
ValueId unscaled(Rewriter& graph, ValueId value, float& scale) {
  while (true) {
    value = graph.root(value);
    const auto product = graph.with_number(value, Function::multiply);
    const auto step = product ? product : graph.with_number(value, Function::divide);
    if (!step) return value;
    const float next = product ? scale * step->second : scale / step->second;
    if (!std::isfinite(next) || next <= 0) return value;
    scale = next;
    value = step->first;
  }
}

struct Scores {
  const Node* product = nullptr;
  float scale = 1;
  ValueId mask = kAbsent;
};

std::optional<Scores> scaled_product(Rewriter& graph, ValueId value,
                                     const std::vector<Dim>& shape) {
  if (value == kAbsent || graph.type(value).shape != shape) return std::nullopt;
  Scores scores;
  scores.product = graph.producer<MatmulOp>(unscaled(graph, value, scores.scale));
  return scores.product != nullptr ? std::optional(scores) : std::nullopt;
}

std::optional<Scores> find_scores(Rewriter& graph, ValueId value) {
  const std::vector<Dim> shape = shape_of(graph, value);
  if (const auto plain = scaled_product(graph, value, shape)) return plain;
  const Node* node = graph.producer<ElementwiseOp>(value);
  if (node == nullptr) return std::nullopt;
  auto op = node->as<ElementwiseOp>();
  const bool chooses = op.function == Function::where && node->inputs[ElementwiseOp::kA] != kAbsent;
  if (!chooses && op.function != Function::add) return std::nullopt;
  for (const int own : {0, 1}) {
    const int first = chooses ? ElementwiseOp::kB : ElementwiseOp::kA;
    const int other = first + 1 - own;
    std::optional<Scores> scores = scaled_product(graph, node->inputs[first + own], shape);
    if (!scores) continue;
    scores->mask = node->inputs[other];
    if (!chooses) return scores;
    if (scores->mask != kAbsent || op.number(other) > kHidden) return std::nullopt;
    (own == 0 ? op.b : op.c) = 0;
    scores->mask = graph.node(op, {node->inputs[ElementwiseOp::kA]})[0];
    return scores;
  }
  return std::nullopt;
}

bool is_fixed(const Dim& size) { return size.symbols.empty() && size.factor > 0; }

bool same_matrices(std::span<const Dim> a, std::span<const Dim> b) {
  return a.size() >= 2 && b.size() >= 2 && std::ranges::equal(a.last(2), b.last(2));
}

ValueId recognise(Rewriter& graph, const Node& node) {
  if (!node.is<MatmulOp>()) return kAbsent;
  const ValueId shares = node.inputs[MatmulOp::kA];
  const Node* softmax = graph.source<ReduceOp>(shares);
  if (softmax == nullptr || softmax->as<ReduceOp>().reduction != Reduction::softmax ||
      !graph.is_private(shares)) {
    return kAbsent;
  }
  const ValueId scored = graph.root(softmax->inputs[0]);
  const std::vector<Dim> shape = shape_of(graph, scored);
  std::optional<Scores> scores = find_scores(graph, scored);
  if (!scores || !same_matrices(shape, graph.type(shares).shape) ||
      !same_matrices(shape, graph.type(softmax->outputs[0]).shape) ||
      !same_matrices(shape, graph.type(scores->product->outputs[0]).shape)) {
    return kAbsent;
  }
  const ValueId queries = scores->product->inputs[MatmulOp::kA];
  constexpr int64_t kLargestHead = 256;
  for (const ValueId x : {queries, node.outputs[0]}) {
    const Dim size = graph.type(x).shape.back();
    if (!is_fixed(size) || size.factor > kLargestHead) return kAbsent;
  }

  const bool has_heads = shape.size() == 4 && is_fixed(shape[1]);
  const Dim heads{has_heads ? shape[1].factor : 1};
  const Dim batch = product(std::span(shape).first(has_heads ? 1 : shape.size() - 2));
  const auto by_head = [&](ValueId x) {
    const std::vector<Dim> own = shape_of(graph, x);
    return graph.reshape(x, {batch, heads, own[own.size() - 2], own.back()});
  };
  if (scores->mask != kAbsent && !has_heads && graph.type(scores->mask).shape.size() > 2) {
    scores->mask = by_head(expand(graph, scores->mask, shape));
  }
  return attend(graph,
                {by_head(queries), by_head(scores->product->inputs[MatmulOp::kB]),
                 by_head(move_axis(graph, node.inputs[MatmulOp::kB], -1, -2)), scores->mask},
                scores->scale, false);
}

ValueId absorb_scales(Rewriter& graph, const Node& node) {
  if (!node.is<DenseAttentionOp>()) return kAbsent;
  auto op = node.as<DenseAttentionOp>();
  std::vector<ValueId> inputs = node.inputs;
  for (const size_t position : {DenseAttentionOp::kQueries, DenseAttentionOp::kKeys}) {
    View view = graph.trace(inputs[position]);
    const ValueId scaled = view.base;
    view.base = unscaled(graph, scaled, op.scale);
    if (view.base != scaled) {
      inputs[position] = graph.reshape(copy_view(graph, view), shape_of(graph, inputs[position]));
    }
  }
  return inputs == node.inputs ? kAbsent : graph.node(op, inputs)[0];
}

}  // namespace

void recognise_attention(Graph& graph) {
  Rewriter::apply(graph, recognise);
  Rewriter::apply(graph, absorb_scales);
}

}  // namespace nybble
