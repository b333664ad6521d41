#include <array>
#include <optional>

#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace nybble {
namespace {

using Op = DenseAttentionOp;

constexpr std::array kColumns{&Op::query_column, &Op::key_column, &Op::value_column};

// If an operand is a copy of some columns of wider rows, attention reads them there.
void read_in_place(Rewriter& graph, ValueId& input, int32_t& column) {
  const std::vector<Dim> shape = shape_of(graph, input);
  const Dim rows = shape[0] * shape[1];
  const View view = merged(graph.graph(), graph.trace(input));
  const std::optional<Dim> width = quotient(product(graph.type(view.base).shape), rows);
  const Dim first = view.offset.empty() ? Dim{0} : view.offset.back();
  if (!width || !width->symbols.empty() || width->factor % 8 != 0 || width->factor > INT32_MAX ||
      !first.symbols.empty() || first.factor % 8 != 0 ||
      first.factor + shape[2].factor > width->factor ||
      view != merged(graph.graph(), {view.base, {{rows, *width}, {shape[2], {1}}}, {first}})) {
    return;
  }
  input = graph.reshape(view.base, {shape[0], shape[1], *width});
  column += static_cast<int32_t>(first.factor);
}

// Makes one linear of those that give the operands at these positions.
bool join_projections(Rewriter& graph, const std::vector<size_t>& positions,
                      std::vector<ValueId>& inputs, Op& op) {
  std::vector<ValueId> parts;
  std::vector<const Node*> linears;
  for (const size_t i : positions) {
    parts.push_back(inputs[i]);
    linears.push_back(graph.is_private(inputs[i]) ? graph.producer<LinearOp>(inputs[i]) : nullptr);
  }
  if (!can_join_linears(graph.graph(), linears)) return false;
  const ValueId joined = graph.concat(parts);
  int32_t column = 0;
  for (const size_t i : positions) {
    op.*kColumns[i] += column;
    column += static_cast<int32_t>(graph.type(std::exchange(inputs[i], joined)).shape[2].factor);
  }
  return true;
}

ValueId rewrite(Rewriter& graph, const Node& node) {
  if (!node.is<Op>()) return kAbsent;
  auto op = node.as<Op>();
  std::vector<ValueId> inputs = node.inputs;
  // A pool's queries have another source, and some models give their keys no bias.
  for (const std::vector<size_t>& positions :
       {std::vector<size_t>{Op::kQueries, Op::kKeys, Op::kValues},
        {Op::kKeys, Op::kValues},
        {Op::kQueries, Op::kValues}}) {
    if (join_projections(graph, positions, inputs, op)) break;
  }
  for (size_t i = 0; i < kColumns.size(); ++i) {
    if (graph.source<StridedOp>(inputs[i]) != nullptr)
      read_in_place(graph, inputs[i], op.*kColumns[i]);
  }
  return graph.node(op, inputs)[0];
}

}  // namespace

void share_attention_operands(Graph& graph) { Rewriter::apply(graph, rewrite); }

}  // namespace nybble
