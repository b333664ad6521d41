#pragma once

#include <cstdint>

#include "nybble/tensor.h"

namespace nybble {

// Joins any number of inputs along one axis. Kernels see them all in f32 or all in the compute
// type.
struct ConcatOp {
  static constexpr const char* kName = "concat";

  int32_t inner_axes = 0;  // How many axes follow the one that is joined.

  // An input or the output is a matrix of this width, whose rows are joined.
  int64_t columns(const Shape& shape) const {
    return element_count({shape.end() - inner_axes - 1, shape.end()});
  }

  void visit(auto&& field) { field("inner_axes", inner_axes); }
};

}  // namespace nybble
