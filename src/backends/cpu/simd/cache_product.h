#pragma once

// Attention's two products. Keys and values need no decoding, so here the sums stay in registers
// while the matrix passes by.

#include <cstring>

#include "backends/cpu/simd/decoders.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// sums [rows][width] += x [rows][depth] . matrix [depth / 2][stride][2], over the depths from
// `first` to `end`. The width is rounded up to whole vectors, and the extra sums hold anything.
template <Precision kPrecision>
struct CacheProduct {
  static constexpr int64_t kRows = 4;
  static constexpr int64_t kVectors = kRegisters / 8;
  static constexpr int64_t kPairWords = 2 / word_columns(kPrecision);

  const float* matrix;  // Each word is a pair of bf16 values.
  int64_t stride;
  int64_t width;
  int64_t first;
  int64_t end;
  const float* x;  // Zero at the depths that share a pair with the first or the last.
  int64_t x_stride;
  float* sums;
  int64_t sums_stride;
  bool overwrites;          // Whether the sums start from zero.
  const void* next_matrix;  // Fetched meanwhile.

  // The fetches are spread over all of the passes through the matrix.
  struct Fetcher {
    const void* base;
    int64_t step_bytes;
    int64_t offset_bytes = 0;
  };

  HWY_NOINLINE void multiply(int64_t rows) const {
    const int64_t passes = rows / kRows + rows % kRows / 2 + rows % 2;
    Fetcher fetcher{next_matrix, kVectors * kLanes * 4 / passes};
    multiply_rows<kRows>(0, rows, fetcher);
  }

  template <int64_t kCount>
  HWY_INLINE void multiply_rows(int64_t row, int64_t rows, Fetcher& fetcher) const {
    for (; row + kCount <= rows; row += kCount) {
      int64_t lane = 0;
      for (; lane < width && lane + kVectors * kLanes <= stride; lane += kVectors * kLanes) {
        multiply_block<kCount, kVectors>(row, lane, fetcher);
      }
      for (; lane < width; lane += kLanes) multiply_block<kCount, 1>(row, lane, fetcher);
    }
    if constexpr (kCount > 1) multiply_rows<kCount / 2>(row, rows, fetcher);
  }

  // Only a block of one vector may reach past the stride.
  template <int64_t kCount, int64_t kWidth>
  HWY_INLINE void multiply_block(int64_t row, int64_t lane, Fetcher& fetcher) const {
    float* to = sums + row * sums_stride + lane;
    Floats dots[kCount * kWidth];
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kCount * kWidth; ++i) dots[i] = splat(0);

    const float* inputs = x + row * x_stride;
    const int64_t left = kWidth == 1 ? stride - lane : kLanes;
    const auto add_pair = [&](int64_t pair, uint32_t mask) HWY_ATTR __attribute__((always_inline)) {
      NYBBLE_UNROLL
      for (int64_t word = 0; word < kPairWords; ++word) {
        Floats weights[kWidth];
        NYBBLE_UNROLL
        for (int64_t v = 0; v < kWidth; ++v) {
          const Floats pairs = load_some(matrix + pair * stride + lane + v * kLanes, left);
          weights[v] = hn::BitCast(kF32, hn::BitCast(kU32, pairs) & hn::Set(kU32, mask));
          if (kPairWords == 2) weights[v] = widen_bf16(weights[v], word);
        }
        NYBBLE_UNROLL
        for (int64_t i = 0; i < kCount * kWidth; ++i) {
          const Floats input = splat(inputs[i / kWidth * x_stride + pair * kPairWords + word]);
          dots[i] = multiply_add<kPrecision>(weights[i % kWidth], input, dots[i]);
        }
      }
    };
    for (int64_t pair = (first + 1) >> 1; pair < end >> 1; ++pair) {
      prefetch<kWidth * kLanes * 4>(fetcher.base, fetcher.offset_bytes);
      fetcher.offset_bytes += fetcher.step_bytes * kWidth / kVectors;
      add_pair(pair, ~0U);
    }
    // What lies outside the depths may be NaN, which a weight of zero would not cancel.
    for (const int64_t edge : {0, 1}) {
      const int64_t depth = edge == 0 ? first : end;
      if ((depth & 1) != 0) add_pair(depth >> 1, edge == 0 ? 0xFFFF0000 : 0xFFFF);
    }

    NYBBLE_UNROLL
    for (int64_t i = 0; i < kCount * kWidth; ++i) {
      float* sum = to + i / kWidth * sums_stride + i % kWidth * kLanes;
      hn::Store(overwrites ? dots[i] : dots[i] + hn::Load(kF32, sum), kF32, sum);
    }
  }
};

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
