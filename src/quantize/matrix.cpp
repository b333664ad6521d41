#include "quantize/matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/parallel.h"
#include "formats/row_encoder.h"

namespace nybble::quantizer {
namespace {

constexpr int64_t kDepthStep = 128;  // So many rows of a strip of b stay in the first cache.
constexpr int64_t kBandRows = 128;
constexpr int64_t kTaskColumns = 256;

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

// kRows rows by two vectors of c, held in registers.
template <class Vector, int kRows>
[[gnu::always_inline]] inline void add_tile(const Product& p, const float* a, const Vector* b,
                                            int64_t depth, float* c) {
  std::array<std::array<Vector, 2>, kRows> sums{};
  for (int64_t k = 0; k < depth; ++k, a += p.a_depth_stride) {
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      sums[row][0] += a[row * p.a_row_stride] * b[2 * k];
      sums[row][1] += a[row * p.a_row_stride] * b[2 * k + 1];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kRows; ++i) {
    constexpr int kLanes = sizeof(Vector) / sizeof(float);
    float* place = c + i / 2 * p.c_stride + i % 2 * kLanes;
    Vector total;
    std::memcpy(&total, place, sizeof total);
    total += p.sign * sums[i / 2][i % 2];
    std::memcpy(place, &total, sizeof total);
  }
}

template <class Vector, int kRows>
[[gnu::always_inline]] inline void add_tiles(const Product& p) {
  alignas(sizeof(Vector)) std::array<Vector, 2 * kDepthStep> strip;
  for (int64_t first = 0; first < p.depth; first += kDepthStep) {
    const int64_t depth = std::min(kDepthStep, p.depth - first);
    const float* a = p.a + first * p.a_depth_stride;
    for (int64_t column = 0; column < p.columns; column += 2 * sizeof(Vector) / sizeof(float)) {
      for (int64_t k = 0; k < depth; ++k) {
        std::memcpy(&strip[2 * k], p.b + (first + k) * p.b_stride + column, 2 * sizeof(Vector));
      }
      for (int64_t row = 0; row < p.rows;) {
        const float* a_rows = a + row * p.a_row_stride;
        float* c = p.c + row * p.c_stride + column;
        if (row + kRows <= p.rows) {
          add_tile<Vector, kRows>(p, a_rows, strip.data(), depth, c);
          row += kRows;
        } else {
          add_tile<Vector, 1>(p, a_rows, strip.data(), depth, c);
          ++row;
        }
      }
    }
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void add_with_avx512(const Product& p) { add_tiles<Floats16, 8>(p); }
[[gnu::target("avx2,fma")]] void add_with_avx2(const Product& p) { add_tiles<Floats8, 4>(p); }
#endif

// h[first + i][j] += sign * sum over k of x[k][first + i] * x[k][j], for j from `from` to `end`.
void add_gram_block(const Matrix& x, int64_t depth, float sign, Matrix& h, int64_t first,
                    int64_t rows, int64_t from, int64_t end) {
  add_product({x[0] + first, 1, x.stride(), x[0] + from, x.stride(), h[first] + from, h.stride(),
               rows, std::min(end, h.columns()) - from, depth, sign});
}

}  // namespace

Matrix::Matrix(const Rows& rows) : Matrix(rows.rows, rows.columns) {
  for (int64_t row = 0; row < rows_; ++row) decode_row(rows, row, (*this)[row]);
}

Matrix Matrix::transposed() const {
  Matrix result(columns_, rows_);
  for (int64_t first = 0; first < rows_; first += kStripColumns) {
    const int64_t end = std::min(first + kStripColumns, rows_);
    for (int64_t column = 0; column < columns_; ++column) {
      for (int64_t row = first; row < end; ++row) result[column][row] = (*this)[row][column];
    }
  }
  return result;
}

float Matrix::amax(int64_t first_column, int64_t count) const {
  float largest = 0;
  for (int64_t i = 0; i < rows_; ++i)
    raise_maxima(row(i).subspan(first_column, count), count, &largest);
  return largest;
}

void add_product(const Product& product) {
  void (*add)(const Product&) = [](const Product& p) { add_tiles<Floats4, 4>(p); };
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add = add_with_avx2;
  if (__builtin_cpu_supports("avx512f")) add = add_with_avx512;
#endif
  add(product);
}

Matrix multiply(const Matrix& a, const Matrix& b) {
  Matrix c(a.rows(), b.columns());
  add_product(
      {a[0], a.stride(), 1, b[0], b.stride(), c[0], c.stride(), c.rows(), c.columns(), b.rows()});
  return c;
}

void add_gram(const Matrix& x, Matrix& sum, int threads) {
  const int64_t size = x.columns();
  parallel_for(ceil_div(size, kBandRows), threads, [&](int64_t band) {
    const int64_t first = band * kBandRows;
    add_gram_block(x, x.rows(), 1, sum, first, std::min(kBandRows, size - first), first, size);
  });
}

void factor_cholesky(Matrix& h, int threads) {
  const int64_t size = h.rows();
  for (int64_t first = 0; first < size; first += kStripColumns) {
    const int64_t end = std::min(first + kStripColumns, size);
    // Small panels are not worth waking the threads for.
    const int64_t span = first * (size - first) < (1 << 21) ? size : kTaskColumns;
    parallel_for(ceil_div(size - first, span), threads, [&](int64_t task) {
      const int64_t from = first + task * span;
      add_gram_block(h, first, -1, h, first, end - first, from, from + span);
    });
    for (int64_t i = first; i < end; ++i) {
      float* row = h[i];
      add_product({h[first] + i, 0, h.stride(), h[first] + first, h.stride(), row + first, 0, 1,
                   size - first, i - first, -1});
      const float inverse = 1 / std::sqrt(row[i]);
      std::fill(row + first, row + i, 0.0F);
      for (int64_t j = i; j < size; ++j) row[j] *= inverse;
    }
  }
}

}  // namespace nybble::quantizer
