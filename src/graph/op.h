#pragma once

// What defines an op. Each has a header in graph/ops with its attributes and meaning, and a source
// file with its definition.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace nybble {

// What an input must be. An op accepts any float type where it takes floats; the precision pass
// then casts the input to the type that kernels see.
enum class InputKind : uint8_t {
  activation,  // Kernels see the device's compute type.
  codes,       // The same, or u8.
  precise,     // Kernels see f32, or the compute type if the value already has it.
  f32,
  any_float,  // Never cast.
  i32,
  any,
};

struct InputRule {
  const char* name;
  InputKind kind = InputKind::activation;
  bool optional = false;
};

struct WeightRule {
  const char* name;
  bool optional = true;
};

enum class StateKind : uint8_t { none, paged, windowed, fixed };

struct StateNeed {
  StateKind kind = StateKind::none;
  int64_t unit_bytes = 0;  // Of one page, or of one sequence's slot.
};

class Signature;
struct ReferenceArgs;

struct OpDefinition {
  std::string_view name;
  std::vector<InputRule> inputs;
  std::vector<WeightRule> weights;
  size_t outputs = 1;     // A node may lack the later ones.
  bool variadic = false;  // The last input repeats.
  bool view = false;      // The output is the first input's memory, or else the weight's.
  // Checks what the rules above cannot say, and gives the types of the outputs.
  std::vector<ValueType> (*infer)(const Signature& node) = nullptr;
  // The meaning of the op, in plain and slow FP32.
  void (*reference)(const ReferenceArgs& args) = nullptr;
  StateNeed (*state)(const Node& node) = nullptr;

  const InputRule& input_rule(size_t position) const {
    return position < inputs.size() ? inputs[position] : inputs.back();
  }
};

std::span<const OpDefinition> op_definitions();
const OpDefinition& find_op(std::string_view name);

// Checks a node's operands and attributes, and gives the types of its outputs.
std::vector<ValueType> infer_outputs(const Graph& graph, const Node& node);

StateNeed state_need(const Node& node);

// A node as its shape rule sees it. Errors thrown from a rule get the node's name in front.
class Signature {
 public:
  Signature(const Graph& graph, const Node& node, const OpDefinition& definition)
      : graph_(graph), node_(node), definition_(definition) {}

  template <class Op>
  Op as() const {
    return node_.as<Op>();
  }

  const Graph& graph() const { return graph_; }
  size_t input_count() const { return node_.inputs.size(); }
  bool has_input(size_t position) const { return node_.inputs[position] != kAbsent; }
  const ValueType& input(size_t position) const;
  const Weight* weight(size_t slot) const;  // Null if absent.

  // The shape of an input, which must have this rank.
  const std::vector<Dim>& shape(size_t position, size_t rank) const;
  // The size of an input's last axis, which must be fixed.
  int64_t width(size_t position) const;

  // These pass if the operand is absent.
  void expect_shape(size_t position, const std::vector<Dim>& expected) const;
  void expect_matrices(size_t slot, const Shape& expected) const;
  void expect_values(size_t slot, int64_t count) const;  // In whatever arrangement.

  void expect_valid(const ValueType& output) const;

  [[noreturn]] void refuse(size_t position, std::string_view expected) const;
  std::string describe(std::span<const Dim> shape) const;

 private:
  const Graph& graph_;
  const Node& node_;
  const OpDefinition& definition_;
};

// Host tensors by the op's positions. Floats are f32, and weights are dequantized to
// [matrices, rows, columns].
struct ReferenceArgs {
  const Node& node;
  std::vector<std::optional<Tensor>> inputs;
  std::vector<std::optional<Tensor>> weights;
  std::vector<Tensor> outputs;
  void* state = nullptr;
  // If set, rounds each row of activations before its product with the weight at `slot`.
  std::function<void(size_t slot, std::span<float> row)> round_activations;
  std::vector<int64_t> sizes;  // Of the graph's symbols.

  template <class T = float>
  const T* input(size_t position) const {
    return inputs[position] ? inputs[position]->as<T>() : nullptr;
  }
  const float* weight(size_t slot) const {
    return weights[slot] ? weights[slot]->as<float>() : nullptr;
  }
  // One of a weight's equal parts, such as an expert's.
  const float* weight_part(size_t slot, int64_t part, int64_t parts) const {
    return weights[slot] ? weight(slot) + weights[slot]->count() / parts * part : nullptr;
  }
  template <class T = float>
  T* output(size_t position = 0) const {
    return outputs[position].as<T>();
  }
  const Shape& shape(size_t position) const { return inputs[position]->shape; }
  // An input seen as a matrix whose rows run along its last axis.
  int64_t width(size_t position) const { return shape(position).back(); }
  int64_t rows(size_t position) const {
    return width(position) == 0 ? 0 : inputs[position]->count() / width(position);
  }
};

}  // namespace nybble
