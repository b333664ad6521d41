#pragma once

// The graph: plain data, tied to no device. Every value is contiguous and row-major.

#include <cstdint>
#include <string>
#include <vector>

#include "formats/weight.h"
#include "graph/attributes.h"
#include "nybble/tensor.h"

namespace nybble {

using SymbolId = int32_t;
using ValueId = int32_t;
using WeightId = int32_t;
constexpr int32_t kAbsent = -1;  // An optional input or weight that a node lacks.

// A size: `factor` times the product of the symbols, which are sorted.
struct Dim {
  int64_t factor = 1;
  std::vector<SymbolId> symbols;

  bool operator==(const Dim&) const = default;
};

// A symbol that has a limit, or that stands for a sum of other symbols' products.
struct SizeRule {
  SymbolId symbol = 0;
  int64_t most = INT64_MAX;
  std::vector<Dim> terms;  // In the form that `simplify` gives; none if the inputs set the symbol.
};

struct ValueType {
  DType dtype = DType::f32;
  std::vector<Dim> shape;

  bool operator==(const ValueType&) const = default;
};

struct Value {
  std::string name;
  ValueType type;
};

// Inputs, weights and outputs are positional; each op's header names the positions.
struct Node {
  std::string op;
  std::string name;
  Attributes attributes;
  std::vector<ValueId> inputs;
  std::vector<WeightId> weights;
  std::vector<ValueId> outputs;

  template <class Op>
  bool is() const {
    return op == Op::kName;
  }
  template <class Op>
  Op as() const {
    return from_attributes<Op>(attributes);
  }
};

struct Graph {
  std::vector<std::string> symbols;
  std::vector<Value> values;
  std::vector<Weight> weights;
  std::vector<Node> nodes;  // Each comes after the nodes that feed it.
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::vector<SizeRule> size_rules;
};

}  // namespace nybble
