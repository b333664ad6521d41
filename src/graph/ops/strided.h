#pragma once

#include <cstdint>
#include <vector>

#include "graph/ops/walk.h"
#include "graph/shapes.h"

namespace nybble {

// A copy of x, of any float type, whose element (i, j, ...) is element number
// offset + i strides[0] + j strides[1] + ... of x. It permutes, slices, repeats and cuts patches.
struct StridedOp {
  static constexpr const char* kName = "strided";

  // Each is a list of sizes, as `encode` writes it. The offset is the sum of its list.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  std::vector<int64_t> offset;

  // At a Problem's sizes. Throws if it would leave the `count` elements of x.
  Walk walk(const Sizes& sizes, int64_t count) const;

  void visit(auto&& field) {
    field("shape", shape);
    field("strides", strides);
    field("offset", offset);
  }
};

}  // namespace nybble
