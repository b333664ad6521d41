#pragma once

// Operations on whole axes, written with the graph's few ops. An axis below 0 counts from the end.

#include <cstdint>
#include <vector>

#include "graph/builder.h"
#include "graph/ops/dense_attention.h"
#include "graph/views.h"
#include "nybble/functions.h"

namespace nybble {

std::vector<Dim> shape_of(const GraphBuilder& graph, ValueId x);

ValueId copy_view(GraphBuilder& graph, const View& view);
ValueId permute(GraphBuilder& graph, ValueId x, const std::vector<int>& axes);
ValueId move_axis(GraphBuilder& graph, ValueId x, int from, int to);
ValueId expand(GraphBuilder& graph, ValueId x, const std::vector<Dim>& shape);
ValueId slice(GraphBuilder& graph, ValueId x, int axis, const Dim& first, const Dim& count,
              int64_t step = 1);
ValueId concat_along(GraphBuilder& graph, const std::vector<ValueId>& parts, int axis);
ValueId pad(GraphBuilder& graph, ValueId x, int axis, int64_t before,
            int64_t after);  // With zeros.
ValueId take(GraphBuilder& graph, ValueId x, ValueId indices, int axis);
ValueId reduce(GraphBuilder& graph, ValueId x, Reduction reduction, int axis);
ValueId matmul(GraphBuilder& graph, ValueId a, ValueId b);  // As in NumPy, for matrices.

// How a convolution moves along one axis.
struct Slide {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
};

// x [B, C, ...] -> [B, ..., C * the window's sizes]: what the window sees at each of its places.
ValueId cut_patches(GraphBuilder& graph, ValueId x, const std::vector<Slide>& window);

struct AttentionInputs {
  ValueId queries = kAbsent;  // [B, H, T, D]
  ValueId keys = kAbsent;     // [B, a divisor of H, S, D]
  ValueId values = kAbsent;   // The same, with any last axis.
  ValueId mask = kAbsent;     // Broadcasts to [B, H, T, S].
  ValueId bounds = kAbsent;
};

ValueId attend(GraphBuilder& graph, const AttentionInputs& inputs, float scale, bool causal);

}  // namespace nybble
