#pragma once

#include <cstdint>

#include "formats/weight.h"
#include "nybble/tensor.h"

namespace nybble {

// The last axis gives the columns, the one before the rows, and any others the matrices.
MatrixRef as_matrices(std::string name, const Shape& shape);

// The shape that an unquantized `matrix` is stored in, without leading axes of size 1.
Shape stored_shape(const MatrixRef& matrix);

// Whether the shapes differ only in axes of size 1, which writers add and drop freely.
bool same_extents(Shape a, Shape b);

// A contiguous tensor's elements from `offset` on, as a tensor that keeps them alive.
Tensor view_of(const Tensor& x, int64_t offset, DType dtype, Shape shape);

}  // namespace nybble
