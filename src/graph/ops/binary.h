#pragma once

#include <cstdint>

namespace nybble {

// a + b or a * b. `b` is an input or else a weight, and its shape is a suffix of a's, so that
// element i of a meets element i % count(b).
struct BinaryOp {
  static constexpr const char* kName = "binary";
  enum Input : uint8_t { kA, kB };
  enum WeightSlot : uint8_t { kConstant };
  enum class Kind : uint8_t { add, multiply };

  Kind kind = Kind::add;

  void visit(auto&& field) { field("kind", kind); }
};

}  // namespace nybble
