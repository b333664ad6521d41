#pragma once

// A tile of queries against the cache, page by page, with a running softmax.

#include <array>
#include <cmath>
#include <limits>

#include "backends/cpu/simd/cache_product.h"
#include "backends/cpu/simd/pages.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// Turns one query's scores for a page into weights, in place, and zero outside [first, end).
template <Precision kPrecision>
HWY_INLINE void weigh_scores(const HeadShape& head, int64_t first, int64_t end, float* scores,
                             float* partial) {
  constexpr int64_t kVectors = kPageTokens / kLanes;
  const bool sees_all = first <= 0 && end >= kPageTokens;
  const Floats scale = splat(head.op.scale * head.op.key_scale);
  const float previous = partial[head.largest_index()];
  Floats maxima = splat(previous);
  Floats scaled[kVectors];
  NYBBLE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    scaled[v] = hn::Load(kF32, scores + v * kLanes) * scale;
    if (!sees_all) {
      const Floats key = hn::Iota(kF32, v * kLanes);
      scaled[v] = hn::IfThenElse(hn::And(hn::Ge(key, splat(first)), hn::Lt(key, splat(end))),
                                 scaled[v], splat(-std::numeric_limits<float>::infinity()));
    }
    maxima = hn::Max(maxima, scaled[v]);
  }
  Floats largest = splat(previous);
  if (!hn::AllFalse(kF32, hn::Gt(maxima, largest))) {
    largest = hn::MaxOfLanes(kF32, maxima);
    const Floats decay = exponential(splat(previous) - largest);
    for (int64_t i = 0; i < head.size; i += kLanes) {
      hn::Store(hn::Load(kF32, partial + i) * decay, kF32, partial + i);
    }
    partial[head.total_index()] *= hn::GetLane(decay);
    partial[head.largest_index()] = hn::GetLane(largest);
  }
  Floats totals = splat(0);
  NYBBLE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const Floats weights = exponential(scaled[v] - largest);
    store_words<kPrecision>(weights, scores, v * kLanes);
    totals += weights;
  }
  partial[head.total_index()] += hn::ReduceSum(kF32, totals);
}

template <Precision kPrecision>
class TileWalk {
 public:
  TileWalk(const HeadShape& head, const AttendTask& task) : head_(head), task_(task) {
    for (int64_t query = 0; query < task.query_count; ++query) {
      const int64_t position = (task.first_query + query) / head.group;
      visible_[query] = {head.first_visible(position), position + 1};
    }
  }

  void run() {
    const int64_t part_bytes = head_.part_bytes();
    const auto part_of = [&](int64_t kv_head, int64_t page) {
      return task_.cache + task_.pages[page] * head_.op.page_bytes() + kv_head * part_bytes;
    };
    for (int64_t page = task_.first_key / kPageTokens; page * kPageTokens < task_.end_key; ++page) {
      const bool is_last = (page + 1) * kPageTokens >= task_.end_key;
      for (int64_t kv_head = 0; kv_head < task_.kv_heads; ++kv_head) {
        const std::byte* part = part_of(kv_head, page);
        const std::byte* next = kv_head + 1 < task_.kv_heads
                                    ? part + part_bytes
                                    : part_of(0, is_last ? page : page + 1);
        if (head_.is_staged()) {
          visit_staged(kv_head, page, part, next);
        } else {
          visit(kv_head, page, part, next);
        }
      }
    }
  }

 private:
  static constexpr bool kRounds = kPrecision != Precision::f32;
  static constexpr int64_t kRoundedStride = kMaxStagedHeadSize / 2;

  const float* queries_of(int64_t kv_head) {
    const float* queries = task_.queries + kv_head * task_.queries_per_kv_head * head_.size;
    if (!kRounds) return queries;
    for (int64_t query = 0; query < task_.query_count && kv_head != rounded_head_; ++query) {
      for (int64_t i = 0; i < head_.size; i += kLanes) {
        store_words<kPrecision>(load_some(queries + query * head_.size + i, head_.size - i),
                                rounded_ + query * kRoundedStride, i);
      }
    }
    rounded_head_ = kv_head;
    return rounded_;
  }

  // `part` holds bf16 keys, then values.
  HWY_NOINLINE void visit(int64_t kv_head, int64_t page, const void* part, const void* next) {
    const int64_t start = page * kPageTokens;
    const int64_t end = std::min(task_.end_key - start, kPageTokens);
    const auto* keys = static_cast<const float*>(part);
    const float* values = keys + kPageTokens / 2 * head_.size;
    const int64_t stride = head_.partial_stride();
    float* partials = task_.partials + kv_head * task_.queries_per_kv_head * stride;
    if (start <= task_.first_key) {
      std::fill_n(partials, task_.query_count * stride, 0.0F);
      for (int64_t query = 0; query < task_.query_count; ++query) {
        // Finite, so that a page with no visible key gives weights of zero, not NaN.
        partials[query * stride + head_.largest_index()] = std::numeric_limits<float>::lowest();
      }
    }

    alignas(kCacheLineBytes) float scores[kTileQueries * kPageTokens];
    CacheProduct<kPrecision>{.matrix = keys,
                             .stride = kPageTokens,
                             .width = end,
                             .first = 0,
                             .end = head_.size,
                             .x = queries_of(kv_head),
                             .x_stride = kRounds ? kRoundedStride : head_.size,
                             .sums = scores,
                             .sums_stride = kPageTokens,
                             .overwrites = true,
                             .next_matrix = values}
        .multiply(task_.query_count);
    for (int64_t query = 0; query < task_.query_count; ++query) {
      weigh_scores<kPrecision>(head_, visible_[query].first - start, visible_[query].end - start,
                               scores + query * kPageTokens, partials + query * stride);
    }
    CacheProduct<kPrecision>{.matrix = values,
                             .stride = head_.size,
                             .width = head_.size,
                             .first = std::max<int64_t>(task_.first_key - start, 0),
                             .end = end,
                             .x = scores,
                             .x_stride = kPageTokens,
                             .sums = partials,
                             .sums_stride = stride,
                             .overwrites = false,
                             .next_matrix = next}
        .multiply(task_.query_count);
  }

  HWY_NOINLINE void visit_staged(int64_t kv_head, int64_t page, const std::byte* part,
                                 const void* next) {
    alignas(kCacheLineBytes) uint16_t staged[2 * kPageTokens * kMaxStagedHeadSize];
    stage_page(head_, part, staged);
    visit(kv_head, page, staged, next);
  }

  struct Keys {
    int64_t first;
    int64_t end;
  };

  const HeadShape& head_;
  const AttendTask& task_;
  std::array<Keys, kTileQueries> visible_;
  int64_t rounded_head_ = -1;
  float rounded_[kRounds ? kTileQueries * kRoundedStride : 1];
};

inline void attend(const HeadShape& head, const AttendTask& task) {
  constexpr Precision kNarrowest = kBf16Dots ? Precision::bf16 : Precision::f32;
  if (head.precision == kNarrowest) return TileWalk<kNarrowest>(head, task).run();
  TileWalk<Precision::f32>(head, task).run();
}

inline void merge(const HeadShape& head, const MergeTask& task) {
  float largest = task.sink;
  for (int64_t part = 0; part < task.parts; ++part) {
    largest = std::max(largest, task.partials[part * task.part_stride + head.largest_index()]);
  }
  const auto factor = [&](int64_t part) HWY_ATTR {
    return exponential(
        splat(task.partials[part * task.part_stride + head.largest_index()] - largest));
  };
  Floats total = exponential(splat(task.sink - largest));
  for (int64_t part = 0; part < task.parts; ++part) {
    total += factor(part) * splat(task.partials[part * task.part_stride + head.total_index()]);
  }
  for (int64_t part = 0; part < task.parts; ++part) {
    const Floats share = factor(part) * splat(head.op.value_scale) / total;
    for (int64_t i = 0; i < head.size; i += kLanes) {
      const Floats before = part == 0 ? splat(0) : load_some(task.y + i, head.size - i);
      const Floats sums = hn::Load(kF32, task.partials + part * task.part_stride + i);
      store_some(hn::MulAdd(sums, share, before), task.y + i, head.size - i);
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
