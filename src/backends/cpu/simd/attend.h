#pragma once

// A tile of queries against the cache, page by page, with a running softmax.

#include <cmath>
#include <limits>

#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/products.h"
#include "graph/ops/attention.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// sums [rows][width] += x [rows][depth] . matrix [depth][width]. The width is rounded up to whole
// strips, and the extra sums hold anything.
struct CacheProduct {
  const uint16_t* matrix;
  int64_t matrix_stride;
  int64_t width;
  const float* x;
  int64_t x_stride;
  int64_t rows;
  float* sums;
  int64_t sums_stride;
  const uint16_t* next_matrix;  // Fetched meanwhile.
};

template <int64_t kDepth>
HWY_INLINE void multiply_cache_step(const CacheProduct& product, int64_t depth) {
  const int64_t first = depth * product.matrix_stride;
  for (int64_t lane = 0; lane < product.width; lane += kStripLanes) {
    prefetch<2 * kDepth * kStripLanes>(product.next_matrix + first + kDepth * lane);
    FloatStrip<kDepth> strip;
    NYBBLE_UNROLL
    for (int64_t v = 0; v < kStripVectors; ++v) {
      NYBBLE_UNROLL
      for (int64_t i = 0; i < kDepth; ++i) {
        strip.weights[v][i] =
            load_bf16(product.matrix + first + i * product.matrix_stride + lane + v * kLanes);
      }
      strip.scales[v] = splat(1);
    }
    strip.accumulate(product.x + depth, product.x_stride, product.rows, product.sums + lane,
                     product.sums_stride);
  }
}

// Reads no row of the matrix outside [depth, end), since a weight of zero would not cancel a NaN.
inline void multiply_cache(const CacheProduct product, int64_t depth, int64_t end) {
  for (; depth + kStepColumns <= end; depth += kStepColumns) {
    multiply_cache_step<kStepColumns>(product, depth);
  }
  for (; depth < end; ++depth) multiply_cache_step<1>(product, depth);
}

// Turns one query's scores for a page into weights, zero outside [first, end).
inline void weigh_scores(const HeadShape& head, int64_t first, int64_t end, float* scores,
                         float* partial) {
  const Floats hidden = splat(-std::numeric_limits<float>::infinity());
  const float previous = partial[head.largest_index()];
  Floats maxima = splat(previous);
  for (int64_t i = 0; i < kPageTokens; i += kLanes) {
    const Floats key = hn::Iota(kF32, i);
    const auto visible = hn::And(hn::Ge(key, splat(first)), hn::Lt(key, splat(end)));
    const Floats score =
        hn::IfThenElse(visible, hn::Load(kF32, scores + i) * splat(head.scale), hidden);
    hn::Store(score, kF32, scores + i);
    maxima = hn::Max(maxima, score);
  }
  const float largest = hn::ReduceMax(kF32, maxima);
  if (largest != previous) {
    const Floats decay = exponential(splat(previous - largest));
    for (int64_t i = 0; i < head.size; i += kLanes) {
      hn::Store(hn::Load(kF32, partial + i) * decay, kF32, partial + i);
    }
    partial[head.total_index()] *= hn::GetLane(decay);
    partial[head.largest_index()] = largest;
  }
  Floats totals = splat(0);
  for (int64_t i = 0; i < kPageTokens; i += kLanes) {
    const Floats weights = exponential(hn::Load(kF32, scores + i) - splat(largest));
    hn::Store(weights, kF32, scores + i);
    totals += weights;
  }
  partial[head.total_index()] += hn::ReduceSum(kF32, totals);
}

inline void attend(const HeadShape& head, const AttendTask& task) {
  const int64_t stride = head.partial_stride();
  std::fill_n(task.partials, task.query_count * stride, 0.0F);
  for (int64_t query = 0; query < task.query_count; ++query) {
    // Finite, so that a page with no visible key gives weights of zero, not NaN.
    task.partials[query * stride + head.largest_index()] = std::numeric_limits<float>::lowest();
  }

  alignas(kCacheLineBytes) float scores[kTileQueries * kPageTokens];
  const int64_t last_page = (task.end_key - 1) / kPageTokens;
  for (int64_t page = task.first_key / kPageTokens; page <= last_page; ++page) {
    const int64_t start = page * kPageTokens;
    const int64_t end = std::min(task.end_key - start, kPageTokens);
    const uint16_t* values = task.cache + task.pages[page] * head.page_stride;
    const uint16_t* next =
        task.cache + task.pages[std::min(page + 1, last_page)] * head.page_stride;
    const int64_t keys_offset = kPageTokens * head.size;

    std::fill_n(scores, task.query_count * kPageTokens, 0.0F);
    multiply_cache({values + keys_offset, kPageTokens, end, task.queries, head.size,
                    task.query_count, scores, kPageTokens, values},
                   0, head.size);
    for (int64_t query = 0; query < task.query_count; ++query) {
      const int64_t position = (task.first_query + query) / head.group;
      weigh_scores(head, head.first_visible(position) - start, position + 1 - start,
                   scores + query * kPageTokens, task.partials + query * stride);
    }
    // The last row of values may be read past its end, where the keys lie.
    multiply_cache({values, head.size, head.size, scores, kPageTokens, task.query_count,
                    task.partials, stride, next + keys_offset},
                   std::max<int64_t>(task.first_key - start, 0), end);
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
