#pragma once

// What the general ops' plans hand to their launches.

#include <array>

#include "backends/cuda/ops/sizes.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/walk.h"

namespace nybble::cuda {

// For strided and elementwise.
struct WalkSizes {
  MapSizes map;  // A row is the walk's last axis.
  Walk walk;
  std::array<DType, Walk::kMostOperands> dtypes{};
  DType output_dtype = DType::f32;
  ElementwiseOp op;
};

struct ReduceSizes {
  static constexpr int kThreads = 128;

  int64_t rows = 0;
  int columns = 0;
  DType dtype = DType::f32;
  Reduction reduction = Reduction::sum;
};

struct MatmulSizes {
  static constexpr int kSide = 32;

  int64_t matrices = 0;
  int rows = 0;
  int columns = 0;
  int depth = 0;

  int64_t squares() const { return matrices * ceil_div(rows, kSide) * ceil_div(columns, kSide); }
};

}  // namespace nybble::cuda
