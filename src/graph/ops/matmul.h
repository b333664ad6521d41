#pragma once

#include <cstdint>

namespace nybble {

// a [..., M, K] and b [..., N, K] -> a b^T [..., M, N]. The leading axes are equal, and no size
// need be fixed.
struct MatmulOp {
  static constexpr const char* kName = "matmul";
  enum Input : uint8_t { kA, kB };

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
