#pragma once

#include <cstdint>

namespace nybble {

// x [T, K] and i32 rows [R] -> [R, K]. A row outside x gives zeros.
struct TakeRowsOp {
  static constexpr const char* kName = "take_rows";
  enum Input : uint8_t { kX, kRows };

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
