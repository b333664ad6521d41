#include "graph/sharding/shard.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "graph/edit.h"
#include "graph/ops/activate.h"
#include "graph/ops/attention.h"
#include "graph/ops/binary.h"
#include "graph/ops/collectives.h"
#include "graph/ops/embedding.h"
#include "graph/ops/head_linear.h"
#include "graph/ops/linear.h"
#include "graph/ops/moe.h"
#include "graph/ops/quantize.h"
#include "graph/ops/recurrent.h"
#include "graph/ops/reshape.h"
#include "graph/ops/sigmoid_gate.h"
#include "graph/passes/passes.h"
#include "graph/sharding/cuts.h"
#include "graph/sharding/slicer.h"

namespace nybble {
namespace {

constexpr int64_t kMostRanks = 1024;

// How many things a node has that cannot be divided, and what they are.
std::pair<int64_t, const char*> indivisibles(const Graph& graph, const Node& node,
                                             const Shard& shard) {
  if (node.is<AttentionOp>()) return {node.as<AttentionOp>().heads, "attention heads"};
  if (node.is<RecurrentOp>()) {
    const auto op = node.as<RecurrentOp>();
    if (op.is_delta()) return {op.heads, "DeltaNet heads"};
    return {op.groups, "groups of Mamba heads"};  // A group is normalised as one.
  }
  if (node.is<MoeOp>() && shard.expert_parallel) {
    return {graph.weights[node.weights[MoeOp::kUp]].matrices, "experts"};
  }
  if (node.is<EmbeddingOp>()) {
    return {graph.weights[node.weights[EmbeddingOp::kTable]].rows, "tokens"};
  }
  return {std::numeric_limits<int64_t>::max(), nullptr};
}

void check_ranks(const Graph& graph, const Shard& shard) {
  std::pair<int64_t, const char*> fewest{kMostRanks, nullptr};
  int64_t common = 0;
  for (const Node& node : graph.nodes) {
    const auto found = indivisibles(graph, node, shard);
    if (found.first < fewest.first) fewest = found;
    if (found.second != nullptr && !node.is<EmbeddingOp>()) common = std::gcd(common, found.first);
  }
  if (shard.ranks >= 1 && shard.ranks <= fewest.first) return;
  require(fewest.second != nullptr, "tensor_parallel_size: expected 1 to {}, found {}", kMostRanks,
          shard.ranks);
  std::string even = "1";
  for (int64_t size = 2; size <= fewest.first; ++size) {
    if (common % size == 0) even += text(", {}", size);
  }
  fail(
      "tensor_parallel_size: expected 1 to {0}, since the model has {0} {1}, found {2}; it splits "
      "evenly over {3}",
      fewest.first, fewest.second, shard.ranks, even);
}

// The activations that are rounded under one block scale.
int64_t rounding_block(Format format) { return std::max(encoding_of(format).group, 1); }

class Sharder {
 public:
  Sharder(Graph& graph, const Shard& shard) : graph_(graph), shard_(shard), slicer_(graph) {}

  // Every value keeps a node that makes it whole. Those that nothing then reads are dead code.
  void run() {
    for (const Node& node : slicer_.whole_nodes()) {
      if (node.is<LinearOp>() && std::ranges::count(graph_.outputs, node.outputs[0]) != 0) {
        gather_logits(node);
      } else if (const std::optional<Node> term = own_term(node)) {
        const ValueId partial = terms_[node.outputs[0]] = slicer_.append(*term);
        add_collective(AllReduceOp{}, node, partial);
      } else {
        graph_.nodes.push_back(node);
      }
    }
    if (unsplit_.empty() || shard_.rank != 0) return;
    warn(
        text("every rank holds all of {} layers, such as {}: {} shares would cut blocks that have "
             "one scale",
             unsplit_.size(), unsplit_.front(), shard_.ranks));
  }

 private:
  // The node that makes this rank's term of the result, if that is a sum over the ranks.
  std::optional<Node> own_term(Node node) {
    if (node.is<EmbeddingOp>()) return split_embedding(std::move(node));
    if (node.is<LinearOp>()) return split_linear(std::move(node));
    if (node.is<MoeOp>()) return split_experts(std::move(node));
    // A shared expert joins the routed ones before they are summed, so the two need one collective.
    const bool adds = node.is<BinaryOp>() && node.as<BinaryOp>().kind == BinaryOp::Kind::add;
    if (!adds && !node.is<SigmoidGateOp>()) return {};
    for (ValueId& input : std::span(node.inputs).first(adds ? 2 : 1)) {
      if (!terms_.contains(input)) return {};
      input = terms_.at(input);
    }
    return node;
  }

  template <class Op>
  void add_collective(const Op& op, const Node& whole, ValueId own) {
    graph_.nodes.push_back({.op = Op::kName,
                            .name = text("{}.{}", whole.name, Op::kName),
                            .attributes = to_attributes(op),
                            .inputs = {own},
                            .outputs = whole.outputs});
  }

  // A table that is tied to the head stays one weight.
  Run take_vocabulary(Node& node, size_t slot) {
    const WeightId whole = node.weights[slot];
    const Run ids = cut_evenly(graph_.weights[whole].rows, shard_.ranks).share(shard_.rank);
    if (!tables_.contains(whole)) {
      tables_[whole] = add_weight(graph_, select_row_runs(graph_.weights[whole], {ids}));
    }
    node.weights[slot] = tables_.at(whole);
    return ids;
  }

  Node split_embedding(Node node) {
    auto op = node.as<EmbeddingOp>();
    op.first_id = static_cast<int32_t>(take_vocabulary(node, EmbeddingOp::kTable).first);
    node.attributes = to_attributes(op);
    return node;
  }

  void gather_logits(const Node& whole) {
    Node node = whole;
    slicer_.slice_weight(node, LinearOp::kUpBias, {take_vocabulary(node, LinearOp::kUp)});
    add_collective(AllGatherOp{shard_.rank, shard_.ranks, slicer_.width(whole.outputs[0])}, whole,
                   slicer_.append(std::move(node)));
  }

  std::optional<Node> split_linear(Node node) {
    const int64_t columns = slicer_.width(node.inputs[LinearOp::kX]);
    int64_t block = finest_block(graph_.weights[node.weights[LinearOp::kUp]].encoding);
    const Node* source = slicer_.producer(node.inputs[LinearOp::kX]);
    for (; source != nullptr && passes_features(*source);
         source = slicer_.producer(source->inputs[0])) {
      if (!source->is<QuantizeOp>()) continue;
      block = std::lcm(block, rounding_block(source->as<QuantizeOp>().format));
    }
    if (source == nullptr) return {};

    std::optional<Cut> cut;
    if (source->is<ActivateOp>()) {
      cut = cut_width(columns, block, shard_.ranks);
    } else if (source->is<AttentionOp>()) {
      const auto op = source->as<AttentionOp>();
      cut = cut_heads(op.heads, op.kv_heads, shard_.ranks).scaled(columns / op.heads);
    } else if (source->is<RecurrentOp>()) {
      const auto op = source->as<RecurrentOp>();
      cut = cut_heads(op.heads, op.groups, shard_.ranks).scaled(columns / op.heads);
    } else {
      return {};
    }
    if (!cut || cut->common_divisor(block) != block) {
      unsplit_.push_back(node.name);
      return {};
    }
    node.inputs[LinearOp::kX] = slicer_.slice(node.inputs[LinearOp::kX], {cut->share(shard_.rank)});
    take_columns(node, LinearOp::kUp, LinearOp::kUpBias, *cut);
    return node;
  }

  static bool passes_features(const Node& node) {
    return node.is<QuantizeOp>() || node.is<SigmoidGateOp>() || node.is<ReshapeOp>() ||
           node.is<HeadLinearOp>() || (node.is<BinaryOp>() && node.inputs[BinaryOp::kB] == kAbsent);
  }

  // Rank 0 alone adds the bias.
  void take_columns(Node& node, size_t slot, size_t bias_slot, const Cut& cut) {
    Weight matrix = graph_.weights[node.weights[slot]];
    if (matrix.encoding.group != 0) {
      matrix.encoding.group = static_cast<int32_t>(cut.common_divisor(matrix.encoding.group));
    }
    node.weights[slot] =
        add_weight(graph_, select_columns(std::move(matrix), cut.share(shard_.rank)));
    if (shard_.rank != 0) node.weights[bias_slot] = kAbsent;
  }

  // Experts that are too narrow to slice are dealt out, whatever was asked for.
  std::optional<Node> split_experts(Node node) {
    const Weight& down = graph_.weights[node.weights[MoeOp::kDown]];
    const Shape shape{down.matrices, down.rows, down.columns};
    const int64_t block =
        std::lcm(finest_block(down.encoding), rounding_block(node.as<MoeOp>().inner_format));
    const std::optional<Cut> cut = cut_width(down.columns, block, shard_.ranks);
    if (cut && !shard_.expert_parallel) {
      slice_experts(node, *cut);
    } else if (down.matrices >= shard_.ranks) {
      deal_experts(node, shape);
    } else {
      unsplit_.push_back(node.name);
      return {};
    }
    return node;
  }

  void slice_experts(Node& node, const Cut& cut) {
    const Runs rows{cut.share(shard_.rank)};
    for (const size_t slot : {MoeOp::kUp, MoeOp::kGate}) slicer_.slice_rows(node, slot, rows);
    for (const size_t slot : {MoeOp::kUpBias, MoeOp::kGateBias}) {
      slicer_.slice_weight(node, slot, rows, cut.bounds.back());
    }
    take_columns(node, MoeOp::kDown, MoeOp::kDownBias, cut);
  }

  void deal_experts(Node& node, const Shape& down) {
    const Run experts = cut_evenly(down[0], shard_.ranks).share(shard_.rank);
    for (const size_t slot : {MoeOp::kUp, MoeOp::kGate, MoeOp::kDown}) {
      slicer_.slice_matrices(node, slot, experts);
    }
    for (const size_t slot : {MoeOp::kUpBias, MoeOp::kGateBias, MoeOp::kDownBias}) {
      slicer_.slice_weight(node, slot, {experts.scaled(down[slot == MoeOp::kDownBias ? 1 : 2])});
    }
    auto op = node.as<MoeOp>();
    op.is_share = true;
    op.first_expert = static_cast<int32_t>(experts.first);
    node.attributes = to_attributes(op);
  }

  Graph& graph_;
  Shard shard_;
  Slicer slicer_;
  std::map<ValueId, ValueId> terms_;  // This rank's term of each value that is a sum over ranks.
  std::map<WeightId, WeightId> tables_;
  std::vector<std::string> unsplit_;
};

}  // namespace

void shard_graph(Graph& graph, const Shard& shard) {
  check_ranks(graph, shard);
  Sharder(graph, shard).run();
  remove_dead_code(graph);
}

}  // namespace nybble
