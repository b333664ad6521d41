#pragma once

// Products and softmax on plain f32 arrays, for operands that are not weights.

#include <cmath>

#include "backends/cpu/routines.h"
#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// A block's sums fill three quarters of the registers.
constexpr int64_t kDenseVectors = kLanes == 16 ? 4 : 2;

template <int64_t kRows, int64_t kVectors>
HWY_NOINLINE void multiply_block(const DenseProduct& task, int64_t row, int64_t column) {
  const float* a = task.a + row * task.a_stride;
  const float* b = task.b + column;
  Floats sums[kRows * kVectors];
  NYBBLE_UNROLL
  for (Floats& sum : sums) sum = splat(0);
  for (int64_t i = 0; i < task.depth; ++i, b += task.b_stride) {
    NYBBLE_UNROLL
    for (int64_t s = 0; s < kRows * kVectors; ++s) {
      sums[s] = hn::MulAdd(splat(a[s / kVectors * task.a_stride + i]),
                           hn::LoadU(kF32, b + s % kVectors * kLanes), sums[s]);
    }
  }
  NYBBLE_UNROLL
  for (int64_t s = 0; s < kRows * kVectors; ++s) {
    const int64_t at = column + s % kVectors * kLanes;
    float* y = task.y + (row + s / kVectors) * task.y_stride + at;
    const int64_t left = task.columns - at;
    store_some(task.adds ? sums[s] + load_some(y, left) : sums[s], y, left);
  }
}

template <int64_t kVectors>
void multiply_columns(const DenseProduct& task, int64_t column) {
  constexpr int64_t kRows = 6;
  int64_t row = 0;
  for (; row + kRows <= task.rows; row += kRows) multiply_block<kRows, kVectors>(task, row, column);
  for (; row < task.rows; ++row) multiply_block<1, kVectors>(task, row, column);
}

inline void multiply_dense(const DenseProduct& task) {
  int64_t column = 0;
  for (; column + (kDenseVectors - 1) * kLanes < task.columns; column += kDenseVectors * kLanes) {
    multiply_columns<kDenseVectors>(task, column);
  }
  for (; column < task.columns; column += kLanes) multiply_columns<1>(task, column);
}

inline float exponentiate_and_sum(const float* x, float shift, int64_t count, float* y) {
  Floats sums = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exponential(load_some(x + i, count - i) - splat(shift));
    store_some(weights, y + i, count - i);
    sums += hn::IfThenElseZero(hn::FirstN(kF32, std::min(count - i, kLanes)), weights);
  }
  return hn::ReduceSum(kF32, sums);
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
