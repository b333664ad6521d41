#include "formats/shapes.h"

#include <utility>

namespace nybble {

MatrixRef as_matrices(std::string name, const Shape& shape) {
  Shape leading = shape;
  if (leading.size() < 2) leading.insert(leading.begin(), 2 - leading.size(), 1);
  MatrixRef matrix{.name = std::move(name), .rows = leading.end()[-2], .columns = leading.back()};
  leading.resize(leading.size() - 2);
  matrix.matrices = element_count(leading);
  return matrix;
}

Shape stored_shape(const MatrixRef& matrix) {
  Shape shape{matrix.matrices, matrix.rows, matrix.columns};
  if (matrix.transposed) std::swap(shape[1], shape[2]);
  while (shape.size() > 1 && shape.front() == 1) shape.erase(shape.begin());
  return shape;
}

bool same_extents(Shape a, Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

Tensor view_of(const Tensor& x, int64_t offset, DType dtype, Shape shape) {
  return {.dtype = dtype,
          .shape = std::move(shape),
          .data = x.as<std::byte>() + offset * size_of(x.dtype),
          .owner = x.owner};
}

}  // namespace nybble
