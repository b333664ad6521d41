#pragma once

// The linear algebra of error compensation: one product, and a Cholesky factor built on it. A
// header-only library would fix the instruction set at compile time; this picks it at run time.

#include <cstdint>
#include <span>
#include <vector>

#include "core/numeric.h"
#include "formats/rows.h"

namespace nybble::quantizer {

constexpr int64_t kStripColumns = 32;

// Row-major f32, starting as zeros. Rows are padded to whole strips.
class Matrix {
 public:
  Matrix() = default;
  // The extra cache line keeps a column from falling into one set of the cache.
  Matrix(int64_t rows, int64_t columns)
      : rows_(rows),
        columns_(columns),
        stride_(round_up(columns, kStripColumns) + 16),
        values_(rows * stride_) {}
  explicit Matrix(const Rows& rows);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t stride() const { return stride_; }
  float* operator[](int64_t row) { return values_.data() + row * stride_; }
  const float* operator[](int64_t row) const { return values_.data() + row * stride_; }
  std::span<const float> row(int64_t index) const {
    return {(*this)[index], static_cast<size_t>(columns_)};
  }

  Matrix transposed() const;
  float amax() const { return amax(0, columns_); }  // NaN beats all.
  float amax(int64_t first_column, int64_t count) const;

 private:
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t stride_ = 0;
  std::vector<float> values_;
};

// c[m][n] += sign * sum over k of a(m, k) * b[k][n]. The columns of b and c start at a strip.
struct Product {
  const float* a;
  int64_t a_row_stride;
  int64_t a_depth_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  float sign = 1;
};
void add_product(const Product& product);

Matrix multiply(const Matrix& a, const Matrix& b);

// Adds x^T x to the upper triangle of `sum`. What lies below it is left undefined.
void add_gram(const Matrix& x, Matrix& sum, int threads);

// Turns the upper triangle of a positive definite h into the R with R^T R = h.
void factor_cholesky(Matrix& h, int threads);

}  // namespace nybble::quantizer
