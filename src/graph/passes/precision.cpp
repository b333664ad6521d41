#include <algorithm>
#include <map>
#include <utility>

#include "graph/edit.h"
#include "graph/op.h"
#include "graph/ops/cast.h"
#include "graph/ops/concat.h"
#include "graph/ops/embedding.h"
#include "graph/ops/reshape.h"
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
    // The parts of a concat need one type.
    const bool narrow = node.is<ConcatOp>() && std::ranges::any_of(node.inputs, [&](ValueId id) {
                          return graph.values[id].type.dtype == compute_dtype;
                        });
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      ValueId& input = node.inputs[i];
      if (input == kAbsent) continue;
      const InputKind kind = op.input_rule(i).kind;
      if (kind == InputKind::precise && graph.values[input].type.dtype != compute_dtype) {
        input = caster.as_type(input, narrow ? compute_dtype : DType::f32);
      }
      const bool floats = is_float(graph.values[input].type.dtype);
      if (kind == InputKind::activation || (kind == InputKind::codes && floats))
        input = caster.as_type(input, compute_dtype);
      if (kind == InputKind::f32) input = caster.as_type(input, DType::f32);
    }
    // The one op that has no float input to take its type from.
    if (node.is<EmbeddingOp>()) {
      node.attributes = to_attributes(EmbeddingOp{compute_dtype, node.as<EmbeddingOp>().first_id});
    }
    if (node.is<CastOp>() && graph.values[node.inputs[0]].type.dtype == node.as<CastOp>().dtype) {
      node.op = ReshapeOp::kName;
      node.attributes = to_attributes(ReshapeOp::to(graph.values[node.inputs[0]].type.shape));
    }
    const std::vector<ValueType> types = infer_outputs(graph, node);
    for (size_t i = 0; i < types.size(); ++i) graph.values[node.outputs[i]].type = types[i];
    graph.nodes.push_back(std::move(node));
  }

  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    graph.outputs[i] = caster.as_type(graph.outputs[i], output_dtypes[i]);
  }
}

}  // namespace nybble
