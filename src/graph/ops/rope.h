#pragma once

#include <cstdint>

namespace nybble {

// Rotary embedding: x [T, heads, D] and i32 positions [T] -> [T, heads, D].
//
// With R frequencies, elements (i, i + R), or (2i, 2i + 1) if `pairs`, turn by the f32 product
// position * frequency[i] and are multiplied by `gain`. Elements from 2R on pass unchanged.
struct RopeOp {
  static constexpr const char* kName = "rope";
  enum Input : uint8_t { kX, kPositions };
  enum WeightSlot : uint8_t { kFrequencies };

  bool pairs = false;
  float gain = 1;

  void visit(auto&& field) {
    field("rope_pairs", pairs);
    field("rope_gain", gain);
  }
};

}  // namespace nybble
