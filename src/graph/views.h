#pragma once

// Arithmetic on the arrangements that a StridedOp can copy.

#include <optional>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "graph/ops/strided.h"

namespace nybble {

struct Axis {
  Dim size;
  Dim stride;

  bool operator==(const Axis&) const = default;
};

// Some elements of `base`, in the order in which the axes count through them.
struct View {
  ValueId base = kAbsent;
  std::vector<Axis> axes;
  std::vector<Dim> offset;  // A sum.

  std::vector<Dim> shape() const;
  StridedOp op() const;
  bool operator==(const View&) const = default;
};

View whole_view(ValueId base, std::span<const Dim> shape);
View view_of(const Node& strided);
// A value of this shape, repeated to fill `target`, to which it broadcasts.
View broadcast_view(ValueId base, std::span<const Dim> shape, std::span<const Dim> target);

// With as few axes as can be. Views of the same elements in the same order are then equal.
View merged(const Graph& graph, const View& view);

// What `outer` would see in a copy of `inner`, as a view of inner's base. An axis of `outer` may
// become several. There is none unless it is right at all sizes of at least 1.
std::optional<View> compose(const Graph& graph, const View& inner, const View& outer);

// The same elements with exactly these axes, if strides can express that.
std::optional<View> with_shape(const Graph& graph, const View& view, std::span<const Dim> shape);

// Whether a copy would equal the base.
bool is_whole(const Graph& graph, const View& view);

}  // namespace nybble
