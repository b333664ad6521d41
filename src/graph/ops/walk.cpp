#include "graph/ops/walk.h"

#include <vector>

#include "core/error.h"

namespace nybble {

Walk make_walk(const Shape& shape, std::span<const Shape> strides) {
  Walk walk;
  if (element_count(shape) == 0) return {.sizes = {0}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    bool merges = true;
    for (size_t i = 0; i < strides.size(); ++i) {
      merges = merges && walk.strides[i][walk.rank - 1] == strides[i][axis] * shape[axis];
    }
    if (!merges && walk.sizes[0] != 1) {
      require(walk.rank < Walk::kMostAxes,
              "shape {}: expected at most {} axes that are moved or repeated apart",
              to_string(shape), Walk::kMostAxes);
      walk.sizes[walk.rank++] = 1;
    }
    walk.sizes[walk.rank - 1] *= shape[axis];
    for (size_t i = 0; i < strides.size(); ++i) walk.strides[i][walk.rank - 1] = strides[i][axis];
  }
  return walk;
}

Walk broadcast_walk(const Shape& shape, std::span<const Shape> operands) {
  std::vector<Shape> strides;
  for (const Shape& operand : operands) {
    auto stride = strides.emplace_back(shape.size(), 0).rbegin();
    int64_t inner = 1;
    for (auto size = operand.rbegin(); size != operand.rend(); inner *= *size++) {
      *stride++ = *size == 1 ? 0 : inner;
    }
  }
  return make_walk(shape, strides);
}

}  // namespace nybble
