#pragma once

#include <utility>

#include "backends/cuda/attention/schedule.h"
#include "backends/cuda/warp.cuh"
#include "runtime/kernel.h"

namespace nybble::cuda::attention {

constexpr int kThreads = kWarps * kWarpThreads;
constexpr float kBitsPerNat = 1.44269504F;  // The softmax works in powers of two.

using Bf16 = uint16_t;

// What every attention kernel is given.
struct Arguments : Sizes {
  const Bf16* qkv;
  const int32_t* positions;
  const int32_t* row_sequences;
  const int2* spans;  // First row, row count.
  const int32_t* page_table;
  const float* query_gain;
  const float* key_gain;
  const float* frequency_table;
  const float* sinks;
  uint8_t* cache;
  Bf16* output;
  float* partials;

  Arguments(const Sizes& sizes, const LaunchArgs& args)
      : Sizes(sizes),
        qkv(static_cast<const Bf16*>(args.inputs[AttentionOp::kQkv])),
        positions(static_cast<const int32_t*>(args.inputs[AttentionOp::kPositions])),
        row_sequences(static_cast<const int32_t*>(args.inputs[AttentionOp::kRowSequences])),
        spans(static_cast<const int2*>(args.inputs[AttentionOp::kSpans])),
        page_table(static_cast<const int32_t*>(args.inputs[AttentionOp::kPageTable])),
        query_gain(static_cast<const float*>(args.weights[AttentionOp::kQueryGain])),
        key_gain(static_cast<const float*>(args.weights[AttentionOp::kKeyGain])),
        frequency_table(static_cast<const float*>(args.weights[AttentionOp::kFrequencies])),
        sinks(static_cast<const float*>(args.weights[AttentionOp::kSinks])),
        cache(static_cast<uint8_t*>(args.state)),
        output(static_cast<Bf16*>(args.outputs[0])),
        partials(static_cast<float*>(args.workspace)) {}

  NYBBLE_DEVICE int page_id(int sequence, int page) const {
    return page_table[int64_t{sequence} * table_pages + page];
  }
  NYBBLE_DEVICE uint8_t* cached(int page_id, int kv_head, bool values) const {
    return cache + cache_offset(page_id, kv_head, values);
  }
};

NYBBLE_DEVICE float bits_per_score(const AttentionOp& op) {
  return op.scale * op.key_scale * kBitsPerNat;
}

// What a row's sums are multiplied by at the end. One that has met no keys gives zeros.
NYBBLE_DEVICE float final_scale(const AttentionOp& op, float total) {
  return total == 0 ? 0 : __fdividef(op.value_scale, total);
}

// Puts the step's keys and values in the cache, and if asked, its prepared queries in the output.
void launch_append(const Arguments& args, bool with_queries, Stream stream);

// Calls f.template operator()<columns>().
template <size_t kIndex = 0, class F>
void with_tile_columns(int columns, F f) {
  if constexpr (kIndex + 1 < kTileColumns.size()) {
    if (columns != kTileColumns[kIndex]) return with_tile_columns<kIndex + 1>(columns, f);
  }
  f.template operator()<kTileColumns[kIndex]>();
}

}  // namespace nybble::cuda::attention
