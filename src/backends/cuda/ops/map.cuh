#pragma once

// The kernel of every op whose outputs do not depend on each other. Such an op is a function of
// one place in a matrix, and of kWidth columns from there.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/octet.cuh"

namespace nybble::cuda {

struct Place {
  int64_t row;
  int64_t column;
  int64_t index;  // In the whole matrix.
  int64_t left;   // Columns from here to the end of the row.
};

template <class Op>
__global__ __launch_bounds__(MapSizes::kThreads) void map_kernel(const __grid_constant__ Op op) {
  let_next_kernel_start();
  const MapSizes& map = op.sizes.map;
  const int64_t steps_per_row = ceil_div(map.columns, Op::kWidth);
  wait_for_previous_kernel();
  for (int64_t step = grid_thread(); step < map.rows * steps_per_row; step += grid_threads()) {
    const int64_t row = map.rows == 1 ? 0 : step / steps_per_row;
    const int64_t column = (step - row * steps_per_row) * Op::kWidth;
    op(Place{row, column, row * map.columns + column, map.columns - column});
  }
}

template <class Op>
void map(const Op& op, Stream stream) {
  launch(map_kernel<Op>, {.grid = op.sizes.map.blocks, .threads = MapSizes::kThreads}, stream, op);
}

}  // namespace nybble::cuda
