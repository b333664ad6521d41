#pragma once

#include <cstdint>

#include "graph/ops/quantize.h"

namespace nybble {

// Attention without a cache, as encoders use it: softmax(scale q . k + mask) v for each head.
//
//   queries  [B, T, any width]: `heads` heads, from `query_column` on
//   keys     [B, S, any width]: `kv_heads` heads, from `key_column` on
//   values   [B, S, any width]: `kv_heads` heads, from `value_column` on
//   output   [B, T, heads * head_size]
//
// The three may be one value, so a fused projection is read in place. Query head h reads key head
// h / (heads / kv_heads). The head size, the columns and the widths are multiples of 8. The other
// inputs are optional:
//
//   mask      f32 [B or 1, heads or 1, T or 1, S], added to the scores; it may hold -infinity
//   bounds    i32 [n + 1], with T = S: rows from bounds[i] up to bounds[i + 1] see only each other.
//             Bounds rise from 0 to T; any others give any values, but touch no other memory.
//   cos, sin  f32 [B or 1, T - unrotated, head_size], with T = S. Each query and key head x in row
//             `unrotated` + r first becomes x cos[r] + turned(x) sin[r]. turned(x) is (-b, a) for
//             the halves (a, b) of x, or with `pairs`, for each two neighbours (a, b).
//
// If `causal`, row t sees the keys up to t. A row that sees no key gives zeros.
struct DenseAttentionOp {
  static constexpr const char* kName = "dense_attention";
  enum Input : uint8_t { kQueries, kKeys, kValues, kMask, kBounds, kCos, kSin };

  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_size = 0;
  int32_t query_column = 0;
  int32_t key_column = 0;
  int32_t value_column = 0;
  float scale = 1;
  bool causal = false;
  bool pairs = false;
  int32_t unrotated = 0;
  OutputRounding rounding;

  void visit(auto&& field) {
    field("heads", heads);
    field("kv_heads", kv_heads);
    field("head_size", head_size);
    field("query_column", query_column);
    field("key_column", key_column);
    field("value_column", value_column);
    field("scale", scale);
    field("causal", causal);
    field("pairs", pairs);
    field("unrotated", unrotated);
    rounding.visit(field);
  }
};

}  // namespace nybble
