#include "graph/validate.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "graph/op.h"

namespace nybble {
namespace {

bool fits(const WeightSlice& slice, int64_t columns) {
  const MatrixRef& matrix = slice.matrix;
  const int64_t stored_rows = element_count({matrix.matrices, matrix.rows});
  return slice.rows > 0 && slice.row_step > 0 && slice.first_row >= 0 &&
         slice.first_row < stored_rows &&
         slice.rows - 1 <= (stored_rows - 1 - slice.first_row) / slice.row_step &&
         slice.first_column >= 0 && matrix.columns >= columns &&
         slice.first_column <= matrix.columns - columns;
}

bool is_known(const Weight& weight) {
  const Encoding& encoding = weight.encoding;
  return weight.format <= Format::int4 && encoding.element <= Element::int4 &&
         encoding.scale <= ScaleType::f32 && encoding.group >= 0 &&
         (encoding.group == 0) == (encoding.scale == ScaleType::none);
}

void validate_rule(const Graph& graph, const SizeRule& rule) {
  validate(graph, "a rule for sizes", {.shape = {{.symbols = {rule.symbol}}}});
  for (const Dim& term : rule.terms) {
    validate(graph, "a sum of sizes", {.shape = {{.symbols = term.symbols}}});
    for (const SizeRule& other : graph.size_rules) {
      require(other.terms.empty() || !std::ranges::binary_search(term.symbols, other.symbol),
              "a sum of sizes holds another sum");
    }
  }
}

// Follows which values exist at each point of a graph.
class Scope {
 public:
  explicit Scope(const Graph& graph) : defined_(graph.values.size()) {}

  void define(ValueId id, std::string_view by) {
    require(id >= 0 && id < std::ssize(defined_) && !defined_[id],
            "{}: value {} does not exist or is defined twice", by, id);
    defined_[id] = true;
  }
  void use(ValueId id, std::string_view by) const {
    require(id >= 0 && id < std::ssize(defined_) && defined_[id],
            "{}: value {} is used before it is defined", by, id);
  }

 private:
  std::vector<bool> defined_;
};

}  // namespace

void validate(const Weight& weight) {
  const Shape shape{weight.matrices, weight.rows, weight.columns};
  require(std::ranges::min(shape) > 0 && element_count(shape) > 0,
          "{}: expected a weight with no empty axis, found shape {}", weight.name,
          to_string(shape));
  require(is_known(weight), "{}: unknown format or encoding", weight.name);
  const int64_t rows = weight.matrices * weight.rows;
  int64_t sliced = 0;
  for (const WeightSlice& slice : weight.slices) {
    require(fits(slice, weight.columns), "{}: a slice lies outside {}", weight.name,
            slice.matrix.name);
    sliced = std::min(sliced + slice.rows, rows + 1);
  }
  require(sliced == rows, "{}: its slices do not add up to its {} rows", weight.name, rows);
}

void validate(const Graph& graph, std::string_view name, const ValueType& type) {
  require(type.dtype <= DType::u8, "{}: unknown element type", name);
  require(type.shape.size() <= kMaxRank, "{}: expected at most {} axes, found {}", name, kMaxRank,
          type.shape.size());
  for (const Dim& dim : type.shape) {
    require(dim.factor >= 0, "{}: expected sizes of at least 0, found {}", name, dim.factor);
    require(std::ranges::is_sorted(dim.symbols) &&
                (dim.symbols.empty() ||
                 (dim.symbols.front() >= 0 && dim.symbols.back() < std::ssize(graph.symbols))),
            "{}: a size is not made of this graph's symbols", name);
  }
}

void validate(const Graph& graph) {
  for (const Weight& weight : graph.weights) validate(weight);
  for (const SizeRule& rule : graph.size_rules) validate_rule(graph, rule);
  for (const Value& value : graph.values) validate(graph, value.name, value.type);
  Scope scope(graph);
  for (const ValueId input : graph.inputs) scope.define(input, "the graph's inputs");
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kAbsent) scope.use(input, node.name);
    }
    std::vector<ValueType> declared;
    for (const ValueId output : node.outputs) {
      scope.define(output, node.name);
      declared.push_back(graph.values[output].type);
    }
    require(declared == infer_outputs(graph, node), "{}: its outputs are not what {} gives",
            node.name, node.op);
  }
  for (const ValueId output : graph.outputs) scope.use(output, "the graph's outputs");
}

}  // namespace nybble
