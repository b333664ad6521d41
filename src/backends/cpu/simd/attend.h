#pragma once

// A tile of queries against the cache, page by page, with a running softmax.

#include <cmath>
#include <limits>

#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/products.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// sums [rows][width] += x [rows][depth] . matrix [depth / 2][stride][2]. The width is rounded up to
// whole strips, and the extra sums hold anything.
struct CacheProduct {
  const uint16_t* matrix;
  int64_t stride;
  int64_t width;
  const float* x;
  int64_t x_stride;
  float* sums;
  int64_t sums_stride;
  const uint16_t* next_matrix;  // Fetched meanwhile.

  // With `kWhole`, the strip lies within the stride. A depth of several starts on an even one.
  template <int64_t kDepth, bool kWhole>
  HWY_INLINE void multiply_strip(int64_t depth, int64_t lane, int64_t rows) const {
    prefetch<2 * kDepth * kStripLanes>(next_matrix + depth * stride + kDepth * lane);
    const float* pairs = reinterpret_cast<const float*>(matrix) + (depth >> 1) * stride + lane;
    FloatStrip<kDepth> strip;
    NYBBLE_UNROLL
    for (int64_t v = 0; v < kStripVectors; ++v) {
      const int64_t left = kWhole ? kLanes : stride - lane - v * kLanes;
      NYBBLE_UNROLL
      for (int64_t i = 0; i < kDepth; ++i) {
        strip.weights[v][i] = widen_bf16(load_some(pairs + i / 2 * stride + v * kLanes, left),
                                         kDepth == 1 ? depth % 2 : i % 2);
      }
      strip.scales[v] = splat(1);
    }
    strip.accumulate(x + depth, x_stride, rows, sums + lane, sums_stride);
  }
};

// Uses no depth outside [depth, end), since a weight of zero would not cancel a NaN.
HWY_NOINLINE inline void multiply_cache(const CacheProduct product, int64_t depth, int64_t end,
                                        int64_t rows) {
  while (depth < end) {
    int64_t lane = 0;
    if (depth % 2 == 0 && depth + kStepColumns <= end) {
      for (; lane < product.width && lane + kStripLanes <= product.stride; lane += kStripLanes) {
        product.multiply_strip<kStepColumns, true>(depth, lane, rows);
      }
      if (lane < product.width) product.multiply_strip<kStepColumns, false>(depth, lane, rows);
      depth += kStepColumns;
    } else {
      for (; lane < product.width; lane += kStripLanes)
        product.multiply_strip<1, false>(depth, lane, rows);
      ++depth;
    }
  }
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

inline void attend_page(const HeadShape& head, const AttendTask& task, int64_t kv_head,
                        int64_t page) {
  const auto keys_of = [&](int64_t of_head, int64_t of_page) {
    return task.cache + task.pages[of_page] * head.page_stride + of_head * head.page_part();
  };
  const int64_t start = page * kPageTokens;
  const int64_t end = std::min(task.end_key - start, kPageTokens);
  const uint16_t* keys = keys_of(kv_head, page);
  const uint16_t* values = keys + head.page_part() / 2;
  const uint16_t* next_keys = kv_head + 1 < task.kv_heads  ? keys_of(kv_head + 1, page)
                              : start + end < task.end_key ? keys_of(0, page + 1)
                                                           : values;
  const float* queries = task.queries + kv_head * task.queries_per_kv_head * head.size;
  const int64_t stride = head.partial_stride();
  float* partials = task.partials + kv_head * task.queries_per_kv_head * stride;

  if (start <= task.first_key) {
    std::fill_n(partials, task.query_count * stride, 0.0F);
    for (int64_t query = 0; query < task.query_count; ++query) {
      // Finite, so that a page with no visible key gives weights of zero, not NaN.
      partials[query * stride + head.largest_index()] = std::numeric_limits<float>::lowest();
    }
  }
  alignas(kCacheLineBytes) float scores[kTileQueries * kPageTokens];
  std::fill_n(scores, task.query_count * kPageTokens, 0.0F);
  multiply_cache({keys, kPageTokens, end, queries, head.size, scores, kPageTokens, values}, 0,
                 head.size, task.query_count);
  for (int64_t query = 0; query < task.query_count; ++query) {
    const int64_t position = (task.first_query + query) / head.group;
    weigh_scores(head, head.first_visible(position) - start, position + 1 - start,
                 scores + query * kPageTokens, partials + query * stride);
  }
  multiply_cache({values, head.size, head.size, scores, kPageTokens, partials, stride, next_keys},
                 std::max<int64_t>(task.first_key - start, 0), end, task.query_count);
}

inline void attend(const HeadShape& head, const AttendTask& task) {
  for (int64_t page = task.first_key / kPageTokens; page * kPageTokens < task.end_key; ++page) {
    for (int64_t kv_head = 0; kv_head < task.kv_heads; ++kv_head)
      attend_page(head, task, kv_head, page);
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
