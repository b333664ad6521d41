#pragma once

#include <cstdint>
#include <span>

#include "core/numeric.h"
#include "nybble/tensor.h"

namespace nybble {

// Where each element of a contiguous result finds its operands. It has at least one axis, and
// neighbouring axes are merged where they can be, so the last is as long as possible.
struct Walk {
  static constexpr int kMostAxes = 8;
  static constexpr int kMostOperands = 3;

  int rank = 1;
  int64_t offset = 0;  // Of every operand's first element.
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code indexes these.
  int64_t sizes[kMostAxes] = {1};
  int64_t strides[kMostOperands][kMostAxes] = {};  // In elements, and never negative.
  // NOLINTEND(modernize-avoid-c-arrays)

  // The operand's element that meets element `index` of the result.
  NYBBLE_HOST_DEVICE int64_t source(int operand, int64_t index) const {
    int64_t at = offset;
    for (int axis = rank - 1; axis > 0; --axis) {
      at += index % sizes[axis] * strides[operand][axis];
      index /= sizes[axis];
    }
    return at + index * strides[operand][0];
  }
};

// From each operand's strides along the axes of `shape`. Throws if too many axes remain.
Walk make_walk(const Shape& shape, std::span<const Shape> strides);

// The same for contiguous operands of these shapes, which broadcast to `shape`.
Walk broadcast_walk(const Shape& shape, std::span<const Shape> operands);

}  // namespace nybble
