#pragma once

#include <cmath>
#include <cstdint>

#include "core/numeric.h"
#include "graph/ops/rope.h"
#include "nybble/format.h"

namespace nybble {

constexpr int64_t kPageTokens = 64;

// Causal attention over a ragged batch, with a paged cache as its state.
//
//   qkv            [T, (heads + 2 kv_heads) * head_size]: all query heads, then keys, then values
//   positions      i32 [T]: each row's place in its sequence
//   row_sequences  i32 [T]: each row's sequence, or -1 for padding, whose output is zero
//   spans          i32 [S, 2]: each sequence's first row and row count (perhaps 0), in row order
//   page_table     i32 [S, P]: the pages of each sequence; only those in use are valid
//   output         [T, heads * head_size]
//
// A sequence's rows have consecutive positions. Their keys and values enter the cache there, and a
// row sees the positions up to its own. Whatever the cache holds past that, NaN included, has no
// effect, so dropping a sequence's last tokens needs no work. A page takes `page_bytes()`, arranged
// as the back end likes.
//
// The gains and the frequencies are optional and come from a fusion pass: each query and key head
// first goes through an RmsNormOp with its gain, then through a RopeOp. The optional sinks [heads]
// are scores that join each softmax and have no value.
struct AttentionOp {
  static constexpr const char* kName = "attention";
  enum Input : uint8_t { kQkv, kPositions, kRowSequences, kSpans, kPageTable };
  enum WeightSlot : uint8_t { kQueryGain, kKeyGain, kFrequencies, kSinks };

  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_size = 0;
  float scale = 1;     // Multiplies q . k before the softmax.
  int32_t window = 0;  // If not 0, a row sees only this many positions, its own included.
  int32_t chunk = 0;   // If not 0, a row sees nothing before the last multiple of this.
  // Latent attention: the input has no value heads, and the cache holds each key once.
  bool keys_are_values = false;
  // The cache holds bf16 values, or else the E4M3 codes of each value divided by its scale.
  bool fp8_cache = false;
  float key_scale = 1;
  float value_scale = 1;
  // If the step is not 0, queries grow with their position: see `query_factor`.
  int32_t temperature_step = 0;
  float temperature_slope = 0;
  float norm_epsilon = 1e-6F;
  RopeOp rope;
  // Unless the format is fp32, a QuantizeOp with these settings rounds the output.
  Format output_format = Format::fp32;
  float output_amax = 0;

  // The heads that a token has in the cache, and the bytes of one of their elements.
  constexpr int32_t cached_heads() const { return keys_are_values ? kv_heads : 2 * kv_heads; }
  constexpr int32_t cached_bytes() const { return fp8_cache ? 1 : 2; }
  constexpr int64_t page_bytes() const {
    return kPageTokens * cached_heads() * head_size * cached_bytes();
  }
  constexpr bool rounds_output() const { return output_format != Format::fp32; }
  // Heads are finished apart, so no scale may depend on more than a block of one.
  constexpr bool can_round_output() const {
    return (output_format == Format::nvfp4 || output_format == Format::fp8) && output_amax > 0 &&
           head_size % 16 == 0 && !keys_are_values;
  }
  constexpr int32_t first_visible(int32_t position) const {
    const int32_t in_window = window == 0 || position < window ? 0 : position + 1 - window;
    return chunk == 0 || position - in_window < position % chunk ? in_window
                                                                 : position - position % chunk;
  }

  void visit(auto&& field) {
    field("heads", heads);
    field("kv_heads", kv_heads);
    field("head_size", head_size);
    field("scale", scale);
    field("window", window);
    field("chunk", chunk);
    field("keys_are_values", keys_are_values);
    field("fp8_cache", fp8_cache);
    field("key_scale", key_scale);
    field("value_scale", value_scale);
    field("temperature_step", temperature_step);
    field("temperature_slope", temperature_slope);
    field("norm_epsilon", norm_epsilon);
    rope.visit(field);
    field("output_format", output_format);
    field("output_amax", output_amax);
  }
};

NYBBLE_HOST_DEVICE float query_factor(const AttentionOp& op, int32_t position) {
  if (op.temperature_step == 0) return 1;
  const int32_t steps = (position + 1) / op.temperature_step;
  return 1 + op.temperature_slope * logf(static_cast<float>(steps + 1));
}

}  // namespace nybble
