#pragma once

#include <cstdint>

#include "graph/ops/collectives.h"

namespace nybble::cuda {

constexpr const char* kAllGather = "cuda.all_gather";
constexpr const char* kAllReduce = "cuda.all_reduce";

struct CollectiveSizes {
  static constexpr int kThreads = 256;

  int64_t rows = 0;
  int64_t columns = 0;  // Of the output.
  int blocks = 0;
  AllGatherOp gather;
};

}  // namespace nybble::cuda
