#include "graph/json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "graph/op.h"
#include "graph/validate.h"

// An attribute is stored as the JSON number or array that it is. JSON has no infinity and no NaN,
// so those are the strings "inf", "-inf" and "nan".
template <>
struct nlohmann::adl_serializer<nybble::Attribute> {
  static void to_json(json& out, const nybble::Attribute& attribute) {
    std::visit([&](const auto& value) { out = value; }, attribute);
    if (const auto* x = std::get_if<double>(&attribute); x != nullptr && !std::isfinite(*x)) {
      out = std::isnan(*x) ? "nan" : *x > 0 ? "inf" : "-inf";
    }
  }
  static void from_json(const json& in, nybble::Attribute& attribute) {
    if (in.is_array()) {
      attribute = in.get<std::vector<int64_t>>();
    } else if (in == "inf" || in == "-inf" || in == "nan") {
      attribute = std::stod(in.get<std::string>());
    } else if (in.is_number_float()) {
      attribute = in.get<double>();
    } else {
      attribute = in.get<int64_t>();
    }
  }
};

namespace nybble {

// Saved programs hold this form, so a field keeps its name and an enumerator its number.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dim, factor, symbols)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SizeRule, symbol, most, terms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ValueType, dtype, shape)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Value, name, type)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Encoding, element, scale, group, zero_points)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MatrixRef, name, matrices, rows, columns, transposed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WeightSlice, matrix, first_row, rows, row_step, first_column)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Weight, name, matrices, rows, columns, format, encoding, slices)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Node, op, name, attributes, inputs, weights, outputs)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Graph, symbols, values, weights, nodes, inputs, outputs,
                                   size_rules)

std::string to_json(const Graph& graph) {
  return nlohmann::json(graph).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Graph graph_from_json(std::string_view json) {
  Graph graph;
  try {
    nlohmann::json::parse(json).get_to(graph);
  } catch (const nlohmann::json::exception& error) {
    fail("the text is not a graph: {}", error.what());
  }
  // An op may have gained optional operands since the text was written.
  for (Node& node : graph.nodes) {
    const OpDefinition& op = find_op(node.op);
    node.inputs.resize(std::max(node.inputs.size(), op.inputs.size()), kAbsent);
    node.weights.resize(std::max(node.weights.size(), op.weights.size()), kAbsent);
  }
  validate(graph);
  return graph;
}

}  // namespace nybble
