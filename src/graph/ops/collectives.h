#pragma once

// The ops by which the ranks of a split model meet. A rank that runs without a Communicator gets
// zeros from the others, and that is what the references compute.

#include <cstdint>

#include "core/numeric.h"

namespace nybble {

// Where part `part` starts when `count` things are cut into `parts` runs. Their lengths differ by
// at most one, and none is longer than the first.
constexpr int64_t start_of_part(int64_t count, int64_t parts, int64_t part) {
  return ceil_div(count * part, parts);
}

// The sum of x over all ranks.
struct AllReduceOp {
  static constexpr const char* kName = "all_reduce";

  void visit(auto&& /*field*/) {}
};

// f32 x [R, own columns] -> [R, columns]: the ranks' columns side by side, as start_of_part cuts
// them.
struct AllGatherOp {
  static constexpr const char* kName = "all_gather";

  int32_t rank = 0;
  int32_t ranks = 1;
  int64_t columns = 0;

  constexpr int64_t start(int64_t of_rank) const { return start_of_part(columns, ranks, of_rank); }
  constexpr int64_t width(int64_t of_rank) const { return start(of_rank + 1) - start(of_rank); }

  void visit(auto&& field) {
    field("rank", rank);
    field("ranks", ranks);
    field("columns", columns);
  }
};

}  // namespace nybble
