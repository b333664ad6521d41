#include "graph/arrange.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "core/error.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"

namespace nybble {
namespace {

std::string describe(const GraphBuilder& graph, std::span<const Dim> shape) {
  return to_string(shape, graph.graph().symbols);
}

int axis_of(const GraphBuilder& graph, ValueId x, int axis) {
  const auto rank = static_cast<int>(graph.type(x).shape.size());
  require(axis >= -rank && axis < rank, "axis: expected one of shape {}, found {}",
          describe(graph, graph.type(x).shape), axis);
  return axis < 0 ? axis + rank : axis;
}

View whole(const GraphBuilder& graph, ValueId x) { return whole_view(x, graph.type(x).shape); }

// How many places a window has along an axis that is already padded.
Dim places(GraphBuilder& graph, const Dim& length, const Slide& slide) {
  const int64_t reach = element_count({slide.size - 1, slide.dilation}) + 1;
  if (length.symbols.empty()) {
    require(length.factor >= reach, "convolve: a window of {} does not fit an axis of {}", reach,
            length.factor);
    return {(length.factor - reach) / slide.stride + 1};
  }
  std::vector<Dim> terms = simplify(graph.graph(), {{length, {-reach}}});
  for (Dim& term : terms) {
    require(term.symbols.empty() || term.factor % slide.stride == 0,
            "convolve: expected a multiple of the stride {} for the size {}", slide.stride,
            describe(graph, {{length}}));
    term.factor = term.factor / slide.stride - (term.factor % slide.stride < 0 ? 1 : 0);
  }
  terms.push_back({1});
  return graph.sum(terms);
}

int64_t fixed_size(const GraphBuilder& graph, const char* name, ValueId x, int axis) {
  const std::vector<Dim>& shape = graph.type(x).shape;
  require(shape.size() == 4 && shape[axis].symbols.empty() && shape[axis].factor > 0,
          "{}: expected [batch, heads, rows, head size] with fixed heads, found {}", name,
          describe(graph, shape));
  return shape[axis].factor;
}

}  // namespace

std::vector<Dim> shape_of(const GraphBuilder& graph, ValueId x) { return graph.type(x).shape; }

ValueId copy_view(GraphBuilder& graph, const View& view) {
  if (is_whole(graph.graph(), view)) return graph.reshape(view.base, view.shape());
  return graph.node(view.op(), {view.base})[0];
}

ValueId permute(GraphBuilder& graph, ValueId x, const std::vector<int>& axes) {
  const View before = whole(graph, x);
  View after{.base = x};
  std::vector<bool> taken(before.axes.size());
  for (const int axis : axes) {
    after.axes.push_back(before.axes[axis_of(graph, x, axis)]);
    taken[axis_of(graph, x, axis)] = true;
  }
  require(std::ranges::count(taken, true) == std::ssize(axes) && axes.size() == taken.size(),
          "permute: expected each of {} axes once, found {}", taken.size(),
          to_string(Shape(axes.begin(), axes.end())));
  return copy_view(graph, after);
}

ValueId move_axis(GraphBuilder& graph, ValueId x, int from, int to) {
  std::vector<int> axes(graph.type(x).shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::erase(axes, axis_of(graph, x, from));
  axes.insert(axes.begin() + axis_of(graph, x, to), from);
  return permute(graph, x, axes);
}

ValueId expand(GraphBuilder& graph, ValueId x, const std::vector<Dim>& shape) {
  require(broadcast(graph.type(x).shape, shape) == shape, "cannot expand shape {} to {}",
          describe(graph, graph.type(x).shape), describe(graph, shape));
  return copy_view(graph, broadcast_view(x, graph.type(x).shape, shape));
}

ValueId slice(GraphBuilder& graph, ValueId x, int axis, const Dim& first, const Dim& count,
              int64_t step) {
  View view = whole(graph, x);
  Axis& cut = view.axes[axis_of(graph, x, axis)];
  const bool fixed = cut.size.symbols.empty() && first.symbols.empty() && count.symbols.empty();
  const bool fits = step > 0 && first.factor >= 0 && count.factor >= 0 &&
                    (!fixed || count.factor == 0 ||
                     (first.factor < cut.size.factor &&
                      count.factor - 1 <= (cut.size.factor - 1 - first.factor) / step));
  require(fits, "slice: cannot take {} from {} on, in steps of {}, out of {}",
          describe(graph, {{count}}), describe(graph, {{first}}), step,
          describe(graph, {{cut.size}}));
  view.offset = {first * cut.stride};
  cut = {count, cut.stride * Dim{step}};
  return copy_view(graph, view);
}

ValueId concat_along(GraphBuilder& graph, const std::vector<ValueId>& parts, int axis) {
  if (parts.empty()) return graph.concat(parts);
  const int joined = axis_of(graph, parts[0], axis);
  std::vector<Dim> sizes;
  sizes.reserve(parts.size());
  for (const ValueId part : parts)
    sizes.push_back(shape_of(graph, part)[axis_of(graph, part, axis)]);
  graph.sum(sizes);
  return graph.concat(parts, static_cast<int>(graph.type(parts[0]).shape.size()) - 1 - joined);
}

ValueId pad(GraphBuilder& graph, ValueId x, int axis, int64_t before, int64_t after) {
  const auto zeros = [&](int64_t count) {
    View view{.base = x};
    for (const Dim& size : graph.type(x).shape) view.axes.push_back({size, {0}});
    view.axes[axis_of(graph, x, axis)].size = {count};
    // Either branch is zero, whatever x holds.
    return graph.node(ElementwiseOp{.function = Function::where}, {copy_view(graph, view)})[0];
  };
  std::vector<ValueId> parts{x};
  if (before > 0) parts.insert(parts.begin(), zeros(before));
  if (after > 0) parts.push_back(zeros(after));
  return parts.size() == 1 ? x : concat_along(graph, parts, axis);
}

ValueId take(GraphBuilder& graph, ValueId x, ValueId indices, int axis) {
  const int before = axis_of(graph, x, axis);
  const ValueId moved = move_axis(graph, x, axis, 0);
  const std::vector<Dim> table = shape_of(graph, moved);
  std::vector<Dim> shape = shape_of(graph, indices);
  const ValueId rows = graph.reshape(moved, {table[0], product(std::span(table).subspan(1))});
  const ValueId taken = graph.take_rows(rows, graph.reshape(indices, {product(shape)}));

  const auto added = std::ssize(shape);
  shape.insert(shape.end(), table.begin() + 1, table.end());
  View view = whole_view(taken, shape);
  std::rotate(view.axes.begin(), view.axes.begin() + added, view.axes.begin() + added + before);
  return copy_view(graph, view);
}

ValueId reduce(GraphBuilder& graph, ValueId x, Reduction reduction, int axis) {
  const ValueId rows = graph.node(ReduceOp{reduction}, {move_axis(graph, x, axis, -1)})[0];
  return move_axis(graph, rows, -1, axis);
}

ValueId matmul(GraphBuilder& graph, ValueId a, ValueId b) {
  const std::vector<Dim> left = shape_of(graph, a);
  const std::vector<Dim> right = shape_of(graph, b);
  std::optional<std::vector<Dim>> batch;
  if (left.size() >= 2 && right.size() >= 2 && left.back() == right[right.size() - 2]) {
    batch =
        broadcast(std::span(left).first(left.size() - 2), std::span(right).first(right.size() - 2));
  }
  require(batch.has_value(), "matmul: cannot multiply shape {} by {}", describe(graph, left),
          describe(graph, right));
  const auto batched = [&](ValueId x, const std::vector<Dim>& own) {
    std::vector<Dim> shape = *batch;
    shape.insert(shape.end(), own.end() - 2, own.end());
    return expand(graph, x, shape);
  };
  return graph.node(MatmulOp{}, {batched(a, left), move_axis(graph, batched(b, right), -1, -2)})[0];
}

ValueId cut_patches(GraphBuilder& graph, ValueId x, const std::vector<Slide>& window) {
  require(graph.type(x).shape.size() == window.size() + 2,
          "convolve: expected a batch, channels and {} more axes, found {}", window.size(),
          describe(graph, graph.type(x).shape));
  int axis = 2;
  for (const Slide& slide : window) {
    require(slide.size > 0 && slide.stride > 0 && slide.dilation > 0 && slide.padding >= 0,
            "convolve: expected sizes, strides and dilations above 0, and no padding below 0");
    x = pad(graph, x, axis++, slide.padding, slide.padding);
  }
  const View image = whole(graph, x);
  View patches{.base = x, .axes = {image.axes[0]}};
  View inside{.axes = {image.axes[1]}};
  for (size_t i = 0; i < window.size(); ++i) {
    const Axis& along = image.axes[i + 2];
    patches.axes.push_back(
        {places(graph, along.size, window[i]), along.stride * Dim{window[i].stride}});
    inside.axes.push_back({{window[i].size}, along.stride * Dim{window[i].dilation}});
  }
  std::vector<Dim> shape = patches.shape();
  shape.push_back(product(inside.shape()));
  patches.axes.insert(patches.axes.end(), inside.axes.begin(), inside.axes.end());
  return graph.reshape(copy_view(graph, patches), shape);
}

ValueId attend(GraphBuilder& graph, const AttentionInputs& inputs, float scale, bool causal) {
  const int64_t key_size = fixed_size(graph, "queries", inputs.queries, 3);
  const int64_t value_size = fixed_size(graph, "values", inputs.values, 3);
  const int64_t size = round_up(std::max(key_size, value_size), 8);
  const int64_t heads = fixed_size(graph, "queries", inputs.queries, 1);
  const int64_t kv_heads = fixed_size(graph, "keys", inputs.keys, 1);
  require(fixed_size(graph, "keys", inputs.keys, 3) == key_size &&
              fixed_size(graph, "values", inputs.values, 1) == kv_heads &&
              element_count({std::max(heads, kv_heads), size}) <= INT32_MAX,
          "attention: queries {}, keys {} and values {} do not fit together",
          describe(graph, shape_of(graph, inputs.queries)),
          describe(graph, shape_of(graph, inputs.keys)),
          describe(graph, shape_of(graph, inputs.values)));
  const auto as_rows = [&](ValueId x) {
    const std::vector<Dim> shape = shape_of(graph, x);
    const ValueId padded = pad(graph, move_axis(graph, x, 1, 2), 3, 0, size - shape[3].factor);
    return graph.reshape(padded, {shape[0], shape[2], shape[1] * Dim{size}});
  };
  ValueId mask = inputs.mask;
  if (mask != kAbsent) {
    std::vector<Dim> shape = shape_of(graph, mask);
    if (shape.size() < 4) shape.insert(shape.begin(), 4 - shape.size(), Dim{1});
    shape.back() = shape_of(graph, inputs.keys)[2];
    mask = expand(graph, mask, shape);
  }
  const DenseAttentionOp op{.heads = static_cast<int32_t>(heads),
                            .kv_heads = static_cast<int32_t>(kv_heads),
                            .head_size = static_cast<int32_t>(size),
                            .scale = scale,
                            .causal = causal};
  const ValueId y = graph.node(op, {as_rows(inputs.queries), as_rows(inputs.keys),
                                    as_rows(inputs.values), mask, inputs.bounds})[0];
  const std::vector<Dim> shape = shape_of(graph, y);
  const ValueId split = graph.reshape(y, {shape[0], shape[1], {heads}, {size}});
  return move_axis(graph, slice(graph, split, 3, {0}, {value_size}), 2, 1);
}

}  // namespace nybble
