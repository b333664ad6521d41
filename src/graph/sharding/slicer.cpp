#include "graph/sharding/slicer.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "graph/edit.h"
#include "graph/op.h"
#include "graph/ops/activate.h"
#include "graph/ops/attention.h"
#include "graph/ops/binary.h"
#include "graph/ops/concat.h"
#include "graph/ops/head_linear.h"
#include "graph/ops/linear.h"
#include "graph/ops/quantize.h"
#include "graph/ops/recurrent.h"
#include "graph/ops/reshape.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/sigmoid_gate.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

Run heads_of(const Node& node, Run features, int64_t head_size) {
  require(features.first % head_size == 0 && features.count % head_size == 0,
          "{}: a rank's share would end inside a head", node.name);
  return {features.first / head_size, features.count / head_size};
}

// The groups that these heads belong to.
Run groups_of(Run heads, int64_t group_heads) {
  const int64_t first = heads.first / group_heads;
  return {first, ceil_div(heads.end(), group_heads) - first};
}

}  // namespace

Slicer::Slicer(Graph& graph)
    : graph_(graph), whole_nodes_(std::exchange(graph.nodes, {})), producers_(graph.values.size()) {
  for (const Node& node : whole_nodes_) {
    for (const ValueId output : node.outputs) producers_[output] = &node;
  }
}

int64_t Slicer::width(ValueId value) const {
  return product(std::span(graph_.values[value].type.shape).subspan(1)).factor;
}

ValueId Slicer::append(Node node) {
  node.outputs = {add_value(graph_, {node.name, infer_outputs(graph_, node).front()})};
  return graph_.nodes.emplace_back(std::move(node)).outputs.front();
}

void Slicer::slice_weight(Node& node, size_t slot, const Runs& runs, int64_t period) {
  WeightId& id = node.weights[slot];
  if (id != kAbsent) id = add_weight(graph_, select_values(graph_.weights[id], runs, period));
}

void Slicer::slice_rows(Node& node, size_t slot, const Runs& rows) {
  WeightId& id = node.weights[slot];
  if (id != kAbsent) id = add_weight(graph_, select_row_runs(graph_.weights[id], rows));
}

void Slicer::slice_matrices(Node& node, size_t slot, Run matrices) {
  WeightId& id = node.weights[slot];
  if (id != kAbsent) id = add_weight(graph_, select_matrices(graph_.weights[id], matrices));
}

ValueId Slicer::slice(ValueId whole, const Runs& features) {
  if (length(features) == width(whole)) return whole;
  require(producer(whole) != nullptr, "{}: an input cannot be split", graph_.values[whole].name);
  Node node = *producer(whole);
  std::vector<Dim> shape = graph_.values[whole].type.shape;
  const bool one_run = features.size() == 1;
  if (node.is<LinearOp>()) {
    for (const size_t slot : {LinearOp::kUp, LinearOp::kGate}) slice_rows(node, slot, features);
    for (const size_t slot : {LinearOp::kUpBias, LinearOp::kGateBias}) {
      slice_weight(node, slot, features);
    }
  } else if (node.is<AttentionOp>() && one_run) {
    slice_attention(node, features[0]);
  } else if (node.is<RecurrentOp>() && one_run) {
    slice_recurrent(node, features[0]);
  } else if (node.is<HeadLinearOp>() && one_run) {
    slice_head_linear(node, features[0]);
  } else if (node.is<ConcatOp>() && (shape.size() == 2 || one_run)) {
    slice_concat(node, features);
  } else if (node.is<ReshapeOp>()) {
    shape[1] = {-1};
    node.attributes = to_attributes(ReshapeOp::to(shape));
    node.inputs[0] = slice(node.inputs[0], features);
  } else if ((node.is<RmsNormOp>() || node.is<RopeOp>()) && one_run) {
    heads_of(node, features[0], shape.back().factor);
    node.inputs[0] = slice(node.inputs[0], features);
  } else {
    slice_elementwise(node, features);
  }
  return append(std::move(node));
}

void Slicer::slice_attention(Node& node, Run features) {
  auto op = node.as<AttentionOp>();
  const int64_t size = op.head_size;
  const Run heads = heads_of(node, features, size);
  const Run kv_heads = groups_of(heads, op.heads / op.kv_heads);
  Runs qkv{features, kv_heads.scaled(size, op.heads * size)};
  if (!op.keys_are_values) qkv.push_back(kv_heads.scaled(size, (op.heads + op.kv_heads) * size));
  node.inputs[AttentionOp::kQkv] = slice(node.inputs[AttentionOp::kQkv], qkv);
  slice_weight(node, AttentionOp::kSinks, {heads});
  op.heads = static_cast<int32_t>(heads.count);
  op.kv_heads = static_cast<int32_t>(kv_heads.count);
  node.attributes = to_attributes(op);
}

void Slicer::slice_recurrent(Node& node, Run features) {
  auto op = node.as<RecurrentOp>();
  const Run heads = heads_of(node, features, op.value_size);
  const Run groups = groups_of(heads, op.group_heads());
  Runs channels{groups.scaled(op.key_size, op.first_query()),
                groups.scaled(op.key_size, op.first_key()), features.scaled(1, op.first_value())};
  std::ranges::sort(channels, {}, &Run::first);
  Runs rates{heads};
  if (op.is_delta()) rates.push_back(heads.scaled(1, op.heads));

  Runs x{features};
  Runs taps;
  for (const Run& run : channels) {
    x.push_back(run.scaled(1, op.values()));
    taps.push_back(run.scaled(kConvolutionTaps));
  }
  if (ValueId& input = node.inputs[RecurrentOp::kRates]; input != kAbsent) {
    input = slice(input, rates);
  } else {
    for (const Run& run : rates) x.push_back(run.scaled(1, op.values() + op.channels()));
  }
  node.inputs[RecurrentOp::kX] = slice(node.inputs[RecurrentOp::kX], x);

  slice_weight(node, RecurrentOp::kFilters, taps);
  slice_weight(node, RecurrentOp::kFilterBias, channels);
  for (const size_t slot : {RecurrentOp::kStepBias, RecurrentOp::kLogRate, RecurrentOp::kSkip}) {
    slice_weight(node, slot, {heads});
  }
  if (!op.is_delta()) slice_weight(node, RecurrentOp::kGain, {features});
  op.heads = static_cast<int32_t>(heads.count);
  op.groups = static_cast<int32_t>(groups.count);
  node.attributes = to_attributes(op);
}

void Slicer::slice_concat(Node& node, const Runs& features) {
  const std::vector<Dim> shape = graph_.values[node.outputs[0]].type.shape;
  if (shape.size() == 3) {  // Each head is joined on its own.
    const Run heads = heads_of(node, features[0], shape[2].factor);
    for (ValueId& part : node.inputs) {
      part = slice(part, {heads.scaled(width(part) / shape[1].factor)});
    }
    return;
  }
  int64_t start = 0;
  for (const ValueId part : std::exchange(node.inputs, {})) {
    const int64_t end = start + width(part);
    Runs inside;
    for (const Run& run : features) {
      const int64_t first = std::max(run.first, start);
      const int64_t count = std::min(run.end(), end) - first;
      if (count > 0) inside.push_back({first - start, count});
    }
    if (!inside.empty()) node.inputs.push_back(slice(part, inside));
    start = end;
  }
}

void Slicer::slice_head_linear(Node& node, Run features) {
  const int64_t all_heads = graph_.weights[node.weights[HeadLinearOp::kMatrices]].matrices;
  const Run heads = heads_of(node, features, width(node.outputs[0]) / all_heads);
  ValueId& x = node.inputs[HeadLinearOp::kX];
  x = slice(x, {heads.scaled(width(x) / all_heads)});
  slice_matrices(node, HeadLinearOp::kMatrices, heads);
}

void Slicer::slice_elementwise(Node& node, const Runs& features) {
  require(node.is<ActivateOp>() || node.is<BinaryOp>() || node.is<QuantizeOp>() ||
              node.is<SigmoidGateOp>(),
          "{}: this {} op cannot be split over ranks", node.name, node.op);
  for (ValueId& input : node.inputs) {
    if (input != kAbsent && width(input) > 1) input = slice(input, features);
  }
  if (node.is<BinaryOp>()) slice_weight(node, BinaryOp::kConstant, features);
}

}  // namespace nybble
