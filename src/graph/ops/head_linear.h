#pragma once

#include <cstdint>

namespace nybble {

// x [T, heads, D] -> [T, heads, N]: the last K elements of each head, times that head's own matrix.
// The matrices are [heads, N, K], or [heads, K, N] if `transposed`.
struct HeadLinearOp {
  static constexpr const char* kName = "head_linear";
  enum Input : uint8_t { kX };
  enum WeightSlot : uint8_t { kMatrices };

  bool transposed = false;

  void visit(auto&& field) { field("transposed", transposed); }
};

}  // namespace nybble
