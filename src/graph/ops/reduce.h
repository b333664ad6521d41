#pragma once

#include <cstdint>
#include <span>

#include "nybble/functions.h"

namespace nybble {

// x [..., K], in f32 or the compute type -> f32 [..., 1], or f32 [..., K] for the reductions that
// give a row. K need not be fixed, and may be 0.
struct ReduceOp {
  static constexpr const char* kName = "reduce";

  Reduction reduction = Reduction::sum;

  constexpr bool gives_row() const { return reduction >= Reduction::softmax; }

  void visit(auto&& field) { field("reduction", reduction); }
};

int64_t index_of_largest(std::span<const float> x);  // As `argmax` defines it; 0 for no values.

}  // namespace nybble
