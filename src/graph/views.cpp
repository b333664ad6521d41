#include "graph/views.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace nybble {
namespace {

using Sum = std::vector<Dim>;

// Whether a sum is at least 0 while each symbol is at least 1. It is if, with each symbol s written
// as 1 + t, no product of the t has a negative factor.
bool never_negative(const Graph& graph, const Sum& sum) {
  Sum shifted;
  for (const Dim& term : simplify(graph, sum)) {
    constexpr size_t kMostSymbols = 8;
    if (term.symbols.size() > kMostSymbols) return false;
    const size_t first = shifted.size();
    shifted.push_back({term.factor});
    for (const SymbolId symbol : term.symbols) {
      for (size_t i = first, end = shifted.size(); i < end; ++i) {
        shifted.push_back(shifted[i] * Dim{.symbols = {symbol}});
      }
    }
  }
  return std::ranges::all_of(simplify(graph, shifted), [](const Dim& x) { return x.factor > 0; });
}

// An axis of the inner view, as a digit of the places in its copy.
struct Digit {
  Axis axis;
  Dim weight;  // How far a step along it moves in the copy.
  Sum first;   // Its value at the outer view's first element.
  Sum room;    // How much higher than at the last element it could go.
};

// Shares a term of the outer view's offset among the digits.
void spread(Dim term, std::span<Digit> digits) {
  for (Digit& digit : digits) {
    const int64_t rest = term.factor % digit.weight.factor;
    if (const auto steps = quotient({term.factor - rest, term.symbols}, digit.weight)) {
      digit.first.push_back(*steps);
      digit.room.push_back(*steps * Dim{-1});
      term.factor = rest;
    }
  }
}

// Appends the axes that an axis of the outer view becomes.
void follow(Axis outer, std::span<Digit> digits, std::vector<Axis>& axes) {
  if (outer.size == Dim{1} || outer.stride.factor == 0) return axes.push_back({outer.size, {0}});
  const auto end = std::ssize(axes);
  for (bool carries = true; carries;) {
    // The last digit's weight is 1, which divides every stride.
    Digit& digit = *std::ranges::find_if(
        digits, [&](const Digit& each) { return quotient(outer.stride, each.weight).has_value(); });
    const Dim step = *quotient(outer.stride, digit.weight);
    const std::optional<Dim> run = quotient(digit.axis.size, step);
    const std::optional<Dim> runs = run ? quotient(outer.size, *run) : std::nullopt;
    carries = runs && *runs != Dim{1} && &digit != digits.data();
    const Dim size = carries ? *run : outer.size;
    axes.insert(axes.begin() + end, {size, step * digit.axis.stride});
    digit.room.insert(digit.room.end(), {step, size * step * Dim{-1}});
    if (carries) outer = {*runs, digit.weight * digit.axis.size};
  }
}

bool is_empty(const View& view) {
  return std::ranges::any_of(view.axes, [](const Axis& axis) { return axis.size.factor == 0; });
}

}  // namespace

std::vector<Dim> View::shape() const {
  std::vector<Dim> sizes(axes.size());
  std::ranges::transform(axes, sizes.begin(), &Axis::size);
  return sizes;
}

StridedOp View::op() const {
  std::vector<Dim> strides(axes.size());
  std::ranges::transform(axes, strides.begin(), &Axis::stride);
  return {encode(shape()), encode(strides), encode(offset)};
}

View whole_view(ValueId base, std::span<const Dim> shape) {
  View view{.base = base};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    view.axes.push_back({shape[axis], product(shape.subspan(axis + 1))});
  }
  return view;
}

View view_of(const Node& strided) {
  const auto op = strided.as<StridedOp>();
  const std::vector<Dim> strides = decode(op.strides);
  View view{.base = strided.inputs[0], .offset = decode(op.offset)};
  for (const Dim& size : decode(op.shape)) view.axes.push_back({size, strides[view.axes.size()]});
  return view;
}

View broadcast_view(ValueId base, std::span<const Dim> shape, std::span<const Dim> target) {
  View view = whole_view(base, shape);
  view.axes.insert(view.axes.begin(), target.size() - shape.size(), Axis{});
  for (size_t axis = 0; axis < target.size(); ++axis) {
    if (view.axes[axis].size == Dim{1}) view.axes[axis] = {target[axis], {0}};
  }
  return view;
}

View merged(const Graph& graph, const View& view) {
  View result{.base = view.base, .offset = simplify(graph, view.offset)};
  for (const Axis& axis : view.axes) {
    if (axis.size == Dim{1}) continue;
    if (!result.axes.empty() && result.axes.back().stride == axis.size * axis.stride) {
      result.axes.back() = {result.axes.back().size * axis.size, axis.stride};
    } else {
      result.axes.push_back(axis);
    }
  }
  return result;
}

std::optional<View> compose(const Graph& graph, const View& inner, const View& outer) {
  if (is_empty(inner) || is_empty(outer)) return std::nullopt;
  View source = merged(graph, inner);
  if (source.axes.empty()) source.axes.push_back({});
  std::vector<Digit> digits;
  for (const Axis& place : whole_view(kAbsent, source.shape()).axes) {
    digits.push_back({source.axes[digits.size()], place.stride, {}, {place.size, {-1}}});
  }

  View result{.base = inner.base, .offset = inner.offset};
  for (const Dim& term : outer.offset) spread(term, digits);
  for (const Axis& axis : outer.axes) follow(axis, digits, result.axes);
  for (const Digit& digit : digits) {
    if (!never_negative(graph, digit.first) || !never_negative(graph, digit.room)) {
      return std::nullopt;
    }
    for (const Dim& steps : digit.first) {
      if (const Dim term = steps * digit.axis.stride; term.factor != 0)
        result.offset.push_back(term);
    }
  }
  return result;
}

std::optional<View> with_shape(const Graph& graph, const View& view, std::span<const Dim> shape) {
  std::optional<View> result = compose(graph, view, whole_view(kAbsent, shape));
  if (result && result->axes.size() != shape.size()) return std::nullopt;
  return result;
}

bool is_whole(const Graph& graph, const View& view) {
  return merged(graph, view) ==
         merged(graph, whole_view(view.base, graph.values[view.base].type.shape));
}

}  // namespace nybble
