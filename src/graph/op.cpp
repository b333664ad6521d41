#include "graph/op.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"
#include "graph/validate.h"

namespace nybble {
namespace {

void check_input(const Graph& graph, ValueId id, const InputRule& rule) {
  if (id == kAbsent && rule.optional) return;
  require(id >= 0 && id < std::ssize(graph.values), "{}: expected a value of this graph, found {}",
          rule.name, id == kAbsent ? "none" : text("id {}", id));
  const DType dtype = graph.values[id].type.dtype;
  const bool integer = rule.kind == InputKind::i32;
  if (rule.kind == InputKind::codes && dtype == DType::u8) return;
  require(rule.kind == InputKind::any || (integer ? dtype == DType::i32 : is_float(dtype)),
          "{}: expected {}, found {}", rule.name, integer ? "int32" : "a float type",
          to_string(dtype));
}

void check_weight(const Graph& graph, WeightId id, const WeightRule& rule) {
  if (id == kAbsent && rule.optional) return;
  require(id >= 0 && id < std::ssize(graph.weights),
          "{}: expected a weight of this graph, found {}", rule.name,
          id == kAbsent ? "none" : text("id {}", id));
}

void check_operands(const Graph& graph, const Node& node, const OpDefinition& op) {
  require(
      op.variadic ? node.inputs.size() >= op.inputs.size() : node.inputs.size() == op.inputs.size(),
      "expected {} inputs, found {}", op.inputs.size(), node.inputs.size());
  require(node.weights.size() == op.weights.size(), "expected {} weights, found {}",
          op.weights.size(), node.weights.size());
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    check_input(graph, node.inputs[i], op.input_rule(i));
  }
  for (size_t i = 0; i < node.weights.size(); ++i) {
    check_weight(graph, node.weights[i], op.weights[i]);
  }
}

}  // namespace

std::span<const OpDefinition> op_definitions() {
  static const std::array table{
      define_activate(),      define_attention(),
      define_binary(),        define_cast(),
      define_concat(),        define_embedding(),
      define_feed_tokens(),   define_head_linear(),
      define_linear(),        define_moe(),
      define_quantize(),      define_recurrent(),
      define_reshape(),       define_rms_norm(),
      define_rope(),          define_sample(),
      define_sigmoid_gate(),  define_take_rows(),
      define_adjust_logits(), define_logprobs(),
      define_constant(),      define_dense_attention(),
      define_elementwise(),   define_matmul(),
      define_reduce(),        define_strided(),
      define_all_gather(),    define_all_reduce(),
      define_latent_heads(),
  };
  return table;
}

const OpDefinition& find_op(std::string_view name) {
  const auto table = op_definitions();
  const auto found = std::ranges::find(table, name, &OpDefinition::name);
  require(found != table.end(), "unknown op '{}'", name);
  return *found;
}

std::vector<ValueType> infer_outputs(const Graph& graph, const Node& node) {
  const OpDefinition& op = find_op(node.op);
  try {
    check_operands(graph, node, op);
    return op.infer(Signature(graph, node, op));
  } catch (const Error& error) {
    fail("{}: {}", node.name, error.what());
  } catch (const std::bad_variant_access&) {
    fail("{}: an attribute has the wrong type", node.name);
  }
}

StateNeed state_need(const Node& node) {
  const OpDefinition& op = find_op(node.op);
  return op.state != nullptr ? op.state(node) : StateNeed{};
}

const ValueType& Signature::input(size_t position) const {
  return graph_.values[node_.inputs[position]].type;
}

const Weight* Signature::weight(size_t slot) const {
  return node_.weights[slot] == kAbsent ? nullptr : &graph_.weights[node_.weights[slot]];
}

const std::vector<Dim>& Signature::shape(size_t position, size_t rank) const {
  if (input(position).shape.size() != rank) refuse(position, text("rank {}", rank));
  return input(position).shape;
}

int64_t Signature::width(size_t position) const {
  const std::vector<Dim>& shape = input(position).shape;
  if (shape.empty() || !shape.back().symbols.empty() || shape.back().factor == 0) {
    refuse(position, "a last axis of a fixed size above 0");
  }
  return shape.back().factor;
}

void Signature::expect_shape(size_t position, const std::vector<Dim>& expected) const {
  if (has_input(position) && input(position).shape != expected) {
    refuse(position, "shape " + describe(expected));
  }
}

void Signature::expect_matrices(size_t slot, const Shape& expected) const {
  const Weight* found = weight(slot);
  if (found == nullptr) return;
  const Shape shape{found->matrices, found->rows, found->columns};
  const int skipped = shape[0] == 1 && expected[0] == 1 ? 1 : 0;
  require(shape == expected, "{} ({}): expected shape {}, found {}", definition_.weights[slot].name,
          found->name, to_string(Shape(expected.begin() + skipped, expected.end())),
          to_string(Shape(shape.begin() + skipped, shape.end())));
}

void Signature::expect_values(size_t slot, int64_t count) const {
  const Weight* found = weight(slot);
  if (found == nullptr) return;
  const int64_t held = found->matrices * found->rows * found->columns;
  require(held == count, "{} ({}): expected {} values, found {}", definition_.weights[slot].name,
          found->name, count, held);
}

void Signature::expect_valid(const ValueType& output) const {
  validate(graph_, "the result", output);
}

void Signature::refuse(size_t position, std::string_view expected) const {
  fail("{}: expected {}, found {}", definition_.input_rule(position).name, expected,
       describe(input(position).shape));
}

std::string Signature::describe(std::span<const Dim> shape) const {
  return to_string(shape, graph_.symbols);
}

}  // namespace nybble
