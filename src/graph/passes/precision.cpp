#include <map>
#include <utility>

#include "graph/edit.h"
#include "graph/op.h"
#include "graph/ops/cast.h"
#include "graph/ops/embedding.h"
#include "graph/passes/passes.h"

namespace nybble {
namespace {

// Appends the casts of values, each at most once.
class Caster {
 public:
  explicit Caster(Graph& graph) : graph_(graph) {}

  ValueId as_type(ValueId value, DType dtype) {
    if (graph_.values[value].type.dtype == dtype) return value;
    const auto [cast, is_new] = casts_.try_emplace({value, dtype});
    if (is_new) {
      Value result = graph_.values[value];
      result.type.dtype = dtype;
      cast->second = add_value(graph_, result);
      graph_.nodes.push_back({.op = CastOp::kName,
                              .name = result.name + ".cast",
                              .attributes = to_attributes(CastOp{.dtype = dtype}),
                              .inputs = {value},
                              .outputs = {cast->second}});
    }
    return cast->second;
  }

 private:
  Graph& graph_;
  std::map<std::pair<ValueId, DType>, ValueId> casts_;
};

}  // namespace

void assign_precision(Graph& graph, DType compute_dtype) {
  std::vector<DType> output_dtypes;
  output_dtypes.reserve(graph.outputs.size());
  for (const ValueId id : graph.outputs) output_dtypes.push_back(graph.values[id].type.dtype);

  Caster caster(graph);
  for (Node& node : std::exchange(graph.nodes, {})) {
    const OpDefinition& op = find_op(node.op);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      ValueId& input = node.inputs[i];
      if (input == kAbsent) continue;
      const InputKind kind = op.input_rule(i).kind;
      if (kind == InputKind::activation) input = caster.as_type(input, compute_dtype);
      if (kind == InputKind::f32) input = caster.as_type(input, DType::f32);
    }
    // The one op that has no float input to take its type from.
    if (node.is<EmbeddingOp>()) node.attributes = to_attributes(EmbeddingOp{compute_dtype});
    const std::vector<ValueType> types = infer_outputs(graph, node);
    for (size_t i = 0; i < types.size(); ++i) graph.values[node.outputs[i]].type = types[i];
    graph.nodes.push_back(std::move(node));
  }

  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    graph.outputs[i] = caster.as_type(graph.outputs[i], output_dtypes[i]);
  }
}

}  // namespace nybble
