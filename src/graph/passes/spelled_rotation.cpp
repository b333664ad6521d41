// Finds x * cos + turned(x) * sin ahead of attention, whatever the order of x's axes.

#include <array>
#include <optional>

#include "graph/ops/concat.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace nybble {
namespace {

using Op = DenseAttentionOp;

struct Rotation {
  ValueId x;
  std::array<ValueId, 2> tables;  // The cosines and the sines.
  bool pairs;
};

bool same_elements(Rewriter& graph, ValueId value, const View& view) {
  return merged(graph.graph(), graph.trace(value)) == merged(graph.graph(), graph.trace(view));
}

// If `value` is turned(x), whether it turns pairs or halves.
std::optional<bool> find_turn(Rewriter& graph, ValueId value, ValueId x) {
  const Node* concat = graph.source<ConcatOp>(value);
  if (concat == nullptr || concat->inputs.size() != 2 || concat->as<ConcatOp>().inner_axes != 0) {
    return std::nullopt;
  }
  const auto negated = graph.with_number(graph.root(concat->inputs[0]), Function::multiply);
  const Dim run = graph.type(concat->inputs[0]).shape.back();
  const Dim both = run * Dim{2};
  const std::optional<Dim> runs = quotient(product(graph.type(x).shape), both);
  if (!negated || negated->second != -1 || !runs ||
      (run != Dim{1} && both != graph.type(x).shape.back())) {
    return std::nullopt;
  }
  const std::vector<Axis> axes{{*runs, both}, {run, {1}}};
  if (same_elements(graph, concat->inputs[1], {x, axes}) &&
      same_elements(graph, negated->first, {x, axes, {run}})) {
    return run == Dim{1};
  }
  return std::nullopt;
}

std::optional<Rotation> find_rotation(Rewriter& graph, ValueId value) {
  const auto terms = graph.operands(value, Function::add);
  if (!terms) return std::nullopt;
  const auto is_full = [&](ValueId x) {
    return x != kAbsent && graph.type(x).shape == graph.type(value).shape;
  };
  // Each bit swaps the operands of the sum or of one of its products.
  for (int swaps = 0; swaps < 8; ++swaps) {
    auto straight =
        graph.operands((swaps & 1) != 0 ? terms->second : terms->first, Function::multiply);
    auto crossed =
        graph.operands((swaps & 1) != 0 ? terms->first : terms->second, Function::multiply);
    if (!straight || !crossed) return std::nullopt;
    if ((swaps & 2) != 0) std::swap(straight->first, straight->second);
    if ((swaps & 4) != 0) std::swap(crossed->first, crossed->second);
    const auto [x, cos] = *straight;
    const auto [turned, sin] = *crossed;
    if (!is_full(x) || !is_full(turned) || cos == kAbsent || sin == kAbsent) continue;
    if (const auto pairs = find_turn(graph, turned, x)) return Rotation{x, {cos, sin}, *pairs};
  }
  return std::nullopt;
}

// The one view that two values are the first and the last part of, along an axis.
std::optional<View> rejoin(Rewriter& graph, ValueId first, ValueId last, size_t axis,
                           const Dim& size) {
  const Graph& all = graph.graph();
  const auto head = with_shape(all, graph.trace(first), graph.type(first).shape);
  std::optional<View> whole = with_shape(all, graph.trace(last), graph.type(last).shape);
  if (!head || !whole) return std::nullopt;
  Axis& joined = whole->axes[axis];
  joined.size = head->axes[axis].size;
  whole->offset.push_back(joined.size * joined.stride * Dim{-1});
  if (merged(all, *whole) != merged(all, *head)) return std::nullopt;
  joined.size = size;
  return whole;
}

// Queries or keys as attention would read them if it did the rotation.
struct Unrotated {
  View rows;
  std::array<View, 2> tables;
  bool pairs = false;
  int64_t skipped = 0;
};

// A table's part in each of the `heads`, which are a view of something of this shape.
std::optional<View> table_for(Rewriter& graph, ValueId table, const View& heads,
                              std::span<const Dim> shape, const Dim& rotated_rows) {
  const Graph& all = graph.graph();
  View repeated = broadcast_view(table, graph.type(table).shape, shape);
  // Unrotated rows make the axis longer than the table's own. They are cut off again below.
  for (size_t axis = 0; axis < shape.size(); ++axis) repeated.axes[axis].size = shape[axis];
  std::optional<View> view = compose(all, repeated, heads);
  if (!view || view->axes.size() != 4 || view->axes[2].stride.factor != 0) return std::nullopt;
  view->axes.erase(view->axes.begin() + 2);
  view->axes[1].size = rotated_rows;
  if (view->axes[0].stride.factor == 0) view->axes[0].size = {1};
  return view;
}

std::optional<Unrotated> unrotate(Rewriter& graph, ValueId input, int64_t head_size) {
  std::vector<Dim> split = shape_of(graph, input);
  split.back().factor /= head_size;
  split.push_back({head_size});
  const std::optional<View> heads = with_shape(graph.graph(), graph.trace(input), split);
  if (!heads || !heads->offset.empty() || heads->axes[3].stride != Dim{1}) return std::nullopt;
  const std::vector<Dim> shape = shape_of(graph, heads->base);
  for (size_t axis = 0; axis < 3; ++axis) {
    if (!quotient(heads->axes[axis].stride, {head_size})) return std::nullopt;
  }
  const Node* concat = graph.producer<ConcatOp>(heads->base);
  if (shape.back() != Dim{head_size} || (concat != nullptr && concat->inputs.size() != 2)) {
    return std::nullopt;
  }
  const auto rotation = find_rotation(graph, concat != nullptr ? concat->inputs[1] : heads->base);
  if (!rotation) return std::nullopt;

  Unrotated result{.rows = *heads, .pairs = rotation->pairs};
  result.rows.base = rotation->x;
  Dim rotated_rows = split[1];
  if (concat != nullptr) {
    const size_t axis = shape.size() - 1 - concat->as<ConcatOp>().inner_axes;
    const Dim skipped = graph.type(concat->inputs[0]).shape[axis];
    const auto whole = rejoin(graph, concat->inputs[0], rotation->x, axis, shape[axis]);
    if (!whole || !skipped.symbols.empty() ||
        whole_view(kAbsent, shape).axes[axis] != heads->axes[1]) {
      return std::nullopt;
    }
    result.rows.base = copy_view(graph, *whole);
    result.skipped = skipped.factor;
    rotated_rows = graph.type(rotation->x).shape[axis];
  }
  for (size_t i = 0; i < result.tables.size(); ++i) {
    const auto table = table_for(graph, rotation->tables[i], *heads, shape, rotated_rows);
    if (!table) return std::nullopt;
    result.tables[i] = *table;
  }
  return result;
}

ValueId absorb_rotation(Rewriter& graph, const Node& node) {
  if (!node.is<Op>() || node.inputs[Op::kCos] != kAbsent) return kAbsent;
  auto op = node.as<Op>();
  const auto queries = unrotate(graph, node.inputs[Op::kQueries], op.head_size);
  const auto keys = unrotate(graph, node.inputs[Op::kKeys], op.head_size);
  if (!queries || !keys || queries->pairs != keys->pairs || queries->skipped != keys->skipped ||
      queries->tables[0].shape() != queries->tables[1].shape()) {
    return kAbsent;
  }
  std::vector<ValueId> inputs = node.inputs;
  for (size_t i = 0; i < 2; ++i) {
    const ValueId table = copy_view(graph, queries->tables[i]);
    if (keys->tables[i].shape() != graph.type(table).shape ||
        !same_elements(graph, table, keys->tables[i])) {
      return kAbsent;
    }
    inputs[Op::kCos + i] = table;
    const ValueId rows = copy_view(graph, (i == Op::kQueries ? queries : keys)->rows);
    inputs[i] = graph.reshape(rows, shape_of(graph, inputs[i]));
  }
  op.pairs = queries->pairs;
  op.unrotated = static_cast<int32_t>(queries->skipped);
  return graph.node(op, inputs)[0];
}

}  // namespace

void recognise_rotation(Graph& graph) { Rewriter::apply(graph, absorb_rotation); }

}  // namespace nybble
