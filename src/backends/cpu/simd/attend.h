#pragma once

// A tile of queries against the cache, page by page, with a running softmax.

#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/products.h"
#include "formats/scalars.h"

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
    const Floats score = hn::IfThenElse(
        visible, hn::Load(kF32, scores + i) * splat(head.op.scale * head.op.key_scale), hidden);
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

// `keys` are bf16, and followed by the values.
inline void attend_page(const HeadShape& head, const AttendTask& task, int64_t kv_head,
                        int64_t page, const uint16_t* keys, const uint16_t* next_keys) {
  const int64_t start = page * kPageTokens;
  const int64_t end = std::min(task.end_key - start, kPageTokens);
  const uint16_t* values = keys + kPageTokens * head.size;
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

// Writes a head's part of a page as bf16 keys and values.
inline void stage_page(const HeadShape& head, const std::byte* part, uint16_t* keys) {
  const int64_t bytes = head.part_bytes();
  if (head.op.fp8_cache) {
    const auto* codes = reinterpret_cast<const uint8_t*>(part);
    for (int64_t i = 0; i < bytes; ++i) keys[i] = bits_of(Minifloat<4, 3>::decode(codes[i])) >> 16;
  } else {
    std::memcpy(keys, part, bytes);
  }
  if (!head.op.keys_are_values) return;
  // Two tokens by two elements lie together in both layouts, with the middle ones swapped.
  uint16_t* values = keys + kPageTokens * head.size;
  for (int64_t i = 0; i < head.size; i += 2) {
    for (int64_t token = 0; token < kPageTokens; token += 2) {
      uint64_t block = 0;
      std::memcpy(&block, keys + i * kPageTokens + 2 * token, sizeof(block));
      const uint64_t difference = (block ^ block >> 16) & 0xFFFF0000;
      block ^= difference | difference << 16;
      std::memcpy(values + token * head.size + 2 * i, &block, sizeof(block));
    }
  }
}

HWY_NOINLINE inline void attend_staged_page(const HeadShape& head, const AttendTask& task,
                                            int64_t kv_head, int64_t page, const std::byte* part,
                                            const uint16_t* next_keys) {
  alignas(kCacheLineBytes) uint16_t staged[2 * kPageTokens * kMaxStagedHeadSize];
  stage_page(head, part, staged);
  attend_page(head, task, kv_head, page, staged, next_keys);
}

inline void attend(const HeadShape& head, const AttendTask& task) {
  const int64_t part_bytes = head.part_bytes();
  const auto part_of = [&](int64_t kv_head, int64_t page) {
    return task.cache + task.pages[page] * head.op.page_bytes() + kv_head * part_bytes;
  };
  for (int64_t page = task.first_key / kPageTokens; page * kPageTokens < task.end_key; ++page) {
    const bool is_last = (page + 1) * kPageTokens >= task.end_key;
    for (int64_t kv_head = 0; kv_head < task.kv_heads; ++kv_head) {
      const std::byte* part = part_of(kv_head, page);
      const auto* next_keys = reinterpret_cast<const uint16_t*>(
          kv_head + 1 < task.kv_heads ? part + part_bytes : part_of(0, is_last ? page : page + 1));
      if (head.is_staged()) {
        attend_staged_page(head, task, kv_head, page, part, next_keys);
      } else {
        attend_page(head, task, kv_head, page, reinterpret_cast<const uint16_t*>(part), next_keys);
      }
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
