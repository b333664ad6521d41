#include "graph/builder.h"

#include <algorithm>
#include <ranges>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/op.h"
#include "graph/ops/cast.h"
#include "graph/ops/concat.h"
#include "graph/ops/embedding.h"
#include "graph/ops/feed_tokens.h"
#include "graph/ops/head_linear.h"
#include "graph/ops/reshape.h"
#include "graph/ops/sample.h"
#include "graph/ops/sigmoid_gate.h"
#include "graph/ops/take_rows.h"
#include "graph/shapes.h"
#include "graph/validate.h"
#include "graph/weights.h"

namespace nybble {
namespace {

bool holds_weight(const Graph& graph, WeightId id) {
  return id >= 0 && id < std::ssize(graph.weights);
}

std::string name_for(const Graph& graph, const Node& node, const std::string& scope) {
  if (node.weights.empty() || !holds_weight(graph, node.weights[0])) {
    return scope.empty() ? node.op : scope + "." + node.op;
  }
  constexpr std::string_view kSuffix = ".weight";
  const std::string& name = graph.weights[node.weights[0]].name;
  return name.ends_with(kSuffix) ? name.substr(0, name.size() - kSuffix.size()) : name;
}

void pad(std::vector<int32_t>& positions, size_t count) {
  positions.resize(std::max(positions.size(), count), kAbsent);
}

}  // namespace

Dim GraphBuilder::symbol(const std::string& name, int64_t most) {
  const auto id =
      static_cast<SymbolId>(std::ranges::find(graph_.symbols, name) - graph_.symbols.begin());
  if (id == std::ssize(graph_.symbols)) graph_.symbols.push_back(name);
  if (most != INT64_MAX) graph_.size_rules.push_back({.symbol = id, .most = most});
  return {.symbols = {id}};
}

Dim GraphBuilder::sum(const std::vector<Dim>& terms) {
  for (const Dim& term : terms) validate(graph_, "sum", {.shape = {{.symbols = term.symbols}}});
  if (const std::optional<Dim> known = find_sum(graph_, terms)) return *known;
  const auto id = static_cast<SymbolId>(graph_.symbols.size());
  std::string name;
  for (const Dim& term : std::views::reverse(
           graph_.size_rules.emplace_back(id, INT64_MAX, simplify(graph_, terms)).terms)) {
    name += (name.empty() || term.factor < 0 ? "" : "+") + to_string(term, graph_.symbols);
  }
  graph_.symbols.push_back("(" + name + ")");
  return {.symbols = {id}};
}

ValueId GraphBuilder::input(std::string name, DType dtype, std::vector<Dim> shape) {
  ValueType type{.dtype = dtype, .shape = std::move(shape)};
  validate(graph_, name, type);
  graph_.inputs.push_back(add_value(graph_, {.name = std::move(name), .type = std::move(type)}));
  return graph_.inputs.back();
}

void GraphBuilder::output(ValueId value, std::string name) {
  type(value);
  if (!name.empty()) graph_.values[value].name = std::move(name);
  graph_.outputs.push_back(value);
}

WeightId GraphBuilder::weight(Weight weight) {
  validate(weight);
  const auto [first, last] = weights_by_name_.equal_range(weight.name);
  for (auto known = first; known != last; ++known) {
    if (graph_.weights[known->second] == weight) return known->second;
  }
  const WeightId id = add_weight(graph_, std::move(weight));
  weights_by_name_.emplace(graph_.weights[id].name, id);
  return id;
}

void GraphBuilder::set_scope(std::string scope) { scope_ = std::move(scope); }

const ValueType& GraphBuilder::type(ValueId value) const {
  require(value >= 0 && value < std::ssize(graph_.values),
          "expected a value of this graph, found id {}", value);
  return graph_.values[value].type;
}

ValueId GraphBuilder::activate(ValueId x, Activation activation, ValueId up) {
  return node(ActivateOp{.activation = activation}, {x, up})[0];
}

ValueId GraphBuilder::attention(ValueId qkv, const RaggedBatch& batch, const AttentionOp& op,
                                WeightId sinks) {
  const bool has_own_table = op.window != 0 && batch.window_page_table != kAbsent;
  const ValueId table = has_own_table ? batch.window_page_table : batch.page_table;
  return node(op, {qkv, batch.positions, batch.row_sequences, batch.spans, table},
              {kAbsent, kAbsent, kAbsent, sinks})[0];
}

ValueId GraphBuilder::binary(BinaryOp::Kind kind, ValueId a, ValueId b) {
  return node(BinaryOp{.kind = kind}, {a, b})[0];
}

ValueId GraphBuilder::binary_constant(BinaryOp::Kind kind, ValueId a, WeightId constant) {
  return node(BinaryOp{.kind = kind}, {a}, {constant})[0];
}

ValueId GraphBuilder::cast(ValueId x, DType dtype) { return node(CastOp{.dtype = dtype}, {x})[0]; }

ValueId GraphBuilder::concat(std::vector<ValueId> parts, int32_t inner_axes) {
  return node(ConcatOp{inner_axes}, std::move(parts))[0];
}

ValueId GraphBuilder::embedding(ValueId ids, WeightId table, DType dtype) {
  return node(EmbeddingOp{.dtype = dtype}, {ids}, {table})[0];
}

ValueId GraphBuilder::feed_tokens(ValueId ids, ValueId sampled) {
  return node(FeedTokensOp{}, {ids, sampled})[0];
}

ValueId GraphBuilder::head_linear(ValueId x, WeightId matrices, bool transposed) {
  return node(HeadLinearOp{.transposed = transposed}, {x}, {matrices})[0];
}

ValueId GraphBuilder::linear(ValueId x, const LinearWeights& weights, const LinearOp& op) {
  LinearWeights w = weights;
  unify(w.up, w.gate);
  return node(op, {x}, {w.up, w.gate, w.up_bias, w.gate_bias})[0];
}

ValueId GraphBuilder::moe(ValueId x, ValueId router_logits, const MoeWeights& weights,
                          const MoeOp& op) {
  MoeWeights w = weights;
  unify(w.up, w.gate);
  return node(op, {x, router_logits},
              {w.up, w.gate, w.up_bias, w.gate_bias, w.down, w.down_bias, w.choice_bias})[0];
}

ValueId GraphBuilder::quantize(ValueId x, const QuantizeOp& op) { return node(op, {x})[0]; }

ValueId GraphBuilder::reshape(ValueId x, const std::vector<Dim>& shape) {
  return node(ReshapeOp::to(shape), {x})[0];
}

ValueId GraphBuilder::rms_norm(ValueId x, WeightId gain, float epsilon) {
  return node(RmsNormOp{.epsilon = epsilon}, {x}, {gain})[0];
}

ValueId GraphBuilder::rope(ValueId x, ValueId positions, WeightId frequencies, const RopeOp& op) {
  return node(op, {x, positions}, {frequencies})[0];
}

ValueId GraphBuilder::sample(ValueId logits, ValueId settings) {
  return node(SampleOp{}, {logits, settings})[0];
}

ValueId GraphBuilder::sigmoid_gate(ValueId x, ValueId gate) {
  return node(SigmoidGateOp{}, {x, gate})[0];
}

ValueId GraphBuilder::take_rows(ValueId x, ValueId rows) {
  return node(TakeRowsOp{}, {x, rows})[0];
}

Graph GraphBuilder::finish() {
  weights_by_name_.clear();
  scope_.clear();
  return std::exchange(graph_, {});
}

std::vector<ValueId> GraphBuilder::append(const char* op_name, Attributes attributes,
                                          std::vector<ValueId> inputs,
                                          std::vector<WeightId> weights) {
  Node node{.op = op_name,
            .attributes = std::move(attributes),
            .inputs = std::move(inputs),
            .weights = std::move(weights)};
  const OpDefinition& op = find_op(node.op);
  pad(node.inputs, op.inputs.size());
  pad(node.weights, op.weights.size());
  node.name = name_for(graph_, node, scope_);
  for (ValueType& type : infer_outputs(graph_, node)) {
    validate(graph_, node.name, type);
    node.outputs.push_back(add_value(graph_, {.name = node.name, .type = std::move(type)}));
  }
  graph_.nodes.push_back(std::move(node));
  return graph_.nodes.back().outputs;
}

void GraphBuilder::unify(WeightId& up, WeightId& gate) {
  if (!holds_weight(graph_, up) || !holds_weight(graph_, gate) ||
      graph_.weights[up].encoding == graph_.weights[gate].encoding) {
    return;
  }
  Weight wide_up = graph_.weights[up];
  Weight wide_gate = graph_.weights[gate];
  unify_encodings(wide_up, wide_gate);
  up = weight(std::move(wide_up));
  gate = weight(std::move(wide_gate));
}

}  // namespace nybble
