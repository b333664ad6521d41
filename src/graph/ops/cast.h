#pragma once

#include "nybble/tensor.h"

namespace nybble {

// From one float type to another, or to the same as a copy.
struct CastOp {
  static constexpr const char* kName = "cast";

  DType dtype = DType::f32;

  void visit(auto&& field) { field("dtype", dtype); }
};

}  // namespace nybble
