#pragma once

#include <cstdint>

#include "nybble/tensor.h"

namespace nybble {

// i32 ids [...] -> [..., K]: rows of a table [N, K] in any encoding. An id outside it gives zeros.
// Kernels read the linear layers' layout, so a table tied to the output head is held once.
// The table's first row belongs to `first_id`.
struct EmbeddingOp {
  static constexpr const char* kName = "embedding";
  enum Input : uint8_t { kIds };
  enum WeightSlot : uint8_t { kTable };

  DType dtype = DType::bf16;
  int32_t first_id = 0;

  void visit(auto&& field) {
    field("dtype", dtype);
    field("first_id", first_id);
  }
};

}  // namespace nybble
