#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace nybble {

// The same elements in another shape. It is a view: the memory plan aliases it and no kernel runs.
struct ReshapeOp {
  static constexpr const char* kName = "reshape";

  // As `encode` writes them. One may be -1, which stands for the size that is left.
  std::vector<int64_t> axes;

  static ReshapeOp to(const std::vector<Dim>& shape);

  void visit(auto&& field) { field("axes", axes); }
};

}  // namespace nybble
