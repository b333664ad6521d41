#pragma once

#include <cstdint>
#include "graph/ops/rope.h"

namespace nybble {

constexpr int64_t kPageTokens = 64;

// Causal attention over a ragged batch, with a paged bf16 cache as its state.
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
// effect, so dropping a sequence's last tokens needs no work. A page takes
// 2 * kv_heads * head_size * kPageTokens bf16 values, arranged as the back end likes.
//
// The weights are optional and come from a fusion pass: each query and key head first goes through
// an RmsNormOp with its gain, then through a RopeOp.
struct AttentionOp {
  static constexpr const char* kName = "attention";
  enum Input : uint8_t { kQkv, kPositions, kRowSequences, kSpans, kPageTable };
  enum WeightSlot : uint8_t { kQueryGain, kKeyGain, kFrequencies };

  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_size = 0;
  float scale = 1;     // Multiplies q . k before the softmax.
  int32_t window = 0;  // If not 0, a row sees only this many positions, its own included.
  float norm_epsilon = 1e-6F;
  RopeOp rope;

  void visit(auto&& field) {
    field("heads", heads);
    field("kv_heads", kv_heads);
    field("head_size", head_size);
    field("scale", scale);
    field("window", window);
    field("norm_epsilon", norm_epsilon);
    rope.visit(field);
  }
};

}  // namespace nybble
