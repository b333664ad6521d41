#include "graph/passes/latent_attention.h"

#include <array>
#include <optional>
#include <utility>

#include "graph/edit.h"
#include "graph/op.h"
#include "graph/ops/attention.h"
#include "graph/ops/concat.h"
#include "graph/ops/head_linear.h"
#include "graph/ops/latent_heads.h"
#include "graph/ops/linear.h"
#include "graph/ops/reshape.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/strided.h"
#include "graph/passes/passes.h"
#include "graph/weights.h"

namespace nybble {
namespace {

using Linears = std::vector<const Node*>;

// The nodes that feed one attention.
struct Feeders {
  Linears queries;  // The rotated parts, then the plain ones.
  Linears keys;     // The rotated part, then the latent vector.
  const Node* absorption = nullptr;
  const Node* key_norm = nullptr;
};

class Fuser {
 public:
  explicit Fuser(Graph& graph) : graph_(graph), flow_(graph) {}

  void run() {
    for (Node node : graph_.nodes) {
      const bool is_latent = node.is<AttentionOp>() && node.as<AttentionOp>().keys_are_values;
      if (const auto feeders = is_latent ? match(node) : std::nullopt) {
        node.inputs[AttentionOp::kQkv] = fuse(*feeders, node.name);
      }
      nodes_.push_back(std::move(node));
    }
    graph_.nodes = std::move(nodes_);
  }

 private:
  // What makes an input of `node`, seen through views, if nothing else uses that.
  template <class Op>
  const Node* feeder(const Node* node, size_t input) const {
    if (node == nullptr) return nullptr;
    ValueId value = node->inputs[input];
    while (const Node* view = flow_.private_producer<ReshapeOp>(value)) value = view->inputs[0];
    return flow_.private_producer<Op>(value);
  }

  const Node* pair(const Node* node, size_t input) const {
    const Node* concat = feeder<ConcatOp>(node, input);
    const bool is_pair =
        concat != nullptr && concat->inputs.size() == 2 && concat->as<ConcatOp>().inner_axes == 0;
    return is_pair ? concat : nullptr;
  }

  const Weight& matrix(const Node* node) const { return graph_.weights[node->weights[0]]; }

  bool can_join(const Linears& linears) const {
    return can_join_linears(graph_, linears) && linears[0]->weights[LinearOp::kUpBias] == kAbsent &&
           graph_.values[linears[0]->outputs[0]].type.shape.size() == 2;
  }

  static bool is_plain(const Node* norm) {
    return norm != nullptr && is_plain_rms_norm(*norm) &&
           norm->weights[RmsNormOp::kGain] != kAbsent &&
           norm->inputs[RmsNormOp::kResidual] == kAbsent;
  }

  std::optional<Feeders> match(const Node& attention) const {
    const Node* both = pair(&attention, AttentionOp::kQkv);
    const Node* query = pair(both, 0);
    const Node* key = pair(both, 1);
    Feeders found{.absorption = feeder<HeadLinearOp>(query, 1),
                  .key_norm = feeder<RmsNormOp>(key, 1)};
    found.queries = {feeder<LinearOp>(query, 0), feeder<LinearOp>(found.absorption, 0)};
    found.keys = {feeder<LinearOp>(key, 0), feeder<LinearOp>(found.key_norm, 0)};
    if (!can_join(found.queries) || !can_join(found.keys) || !is_plain(found.key_norm) ||
        !found.absorption->as<HeadLinearOp>().transposed) {
      return {};
    }
    const Weight& matrices = matrix(found.absorption);
    const bool fits =
        matrices.rows <= LatentHeadsOp::kMostPlain &&
        matrix(found.queries[0]).rows == matrices.matrices * matrix(found.keys[0]).rows &&
        matrix(found.queries[1]).rows == matrices.matrices * matrices.rows &&
        matrix(found.keys[1]).rows == matrices.columns &&
        matrix(found.key_norm).columns == matrices.columns;
    return fits ? std::optional(found) : std::nullopt;
  }

  ValueId fuse(const Feeders& feeders, const std::string& name) {
    const Weight& matrices = matrix(feeders.absorption);
    const LatentHeadsOp op{.heads = static_cast<int32_t>(matrices.matrices),
                           .rotated = static_cast<int32_t>(matrix(feeders.keys[0]).rows),
                           .plain = static_cast<int32_t>(matrices.rows),
                           .latent = static_cast<int32_t>(matrices.columns),
                           .epsilon = feeders.key_norm->as<RmsNormOp>().epsilon};

    // Queries of low rank start with a product on the keys' input, which joins theirs.
    ValueId query_input = feeders.queries[0]->inputs[LinearOp::kX];
    const Node* query_norm = flow_.producer<RmsNormOp>(query_input);
    Linears first = feeders.keys;
    first.push_back(is_plain(query_norm) ? flow_.private_producer<LinearOp>(query_norm->inputs[0])
                                         : nullptr);
    const bool joins_queries = can_join(first);
    const ValueId keys = join(joins_queries ? first : feeders.keys, first[0]->inputs[LinearOp::kX]);
    if (joins_queries) {
      Node norm = *query_norm;
      norm.inputs[RmsNormOp::kX] = columns_from(keys, op.head_size(), norm.name + ".input");
      query_input = append(std::move(norm));
    }
    return append({.op = LatentHeadsOp::kName,
                   .name = name + ".heads",
                   .attributes = to_attributes(op),
                   .inputs = {join(feeders.queries, query_input), keys},
                   .weights = {feeders.absorption->weights[HeadLinearOp::kMatrices],
                               feeders.key_norm->weights[RmsNormOp::kGain]}});
  }

  ValueId join(const Linears& linears, ValueId x) {
    Node fused = *linears[0];
    std::vector<const Weight*> parts;
    for (const Node* linear : linears) parts.push_back(&matrix(linear));
    if (linears.back()->name != fused.name)
      fused.name = joint_name(fused.name, linears.back()->name);
    fused.inputs[LinearOp::kX] = x;
    fused.weights[LinearOp::kUp] = add_weight(graph_, join_rows(parts));
    return append(std::move(fused));
  }

  ValueId columns_from(ValueId x, int64_t first, std::string name) {
    const std::vector<Dim> shape = graph_.values[x].type.shape;
    const StridedOp op{.shape = encode(std::array{shape[0], Dim{shape[1].factor - first}}),
                       .strides = encode(std::array{shape[1], Dim{1}}),
                       .offset = encode(std::array{Dim{first}})};
    return append({.op = StridedOp::kName,
                   .name = std::move(name),
                   .attributes = to_attributes(op),
                   .inputs = {x}});
  }

  ValueId append(Node node) {
    node.outputs = {add_value(graph_, {node.name, infer_outputs(graph_, node).front()})};
    return nodes_.emplace_back(std::move(node)).outputs.front();
  }

  Graph& graph_;
  Dataflow flow_;
  std::vector<Node> nodes_;
};

}  // namespace

void fuse_latent_attention(Graph& graph) { Fuser(graph).run(); }

}  // namespace nybble
