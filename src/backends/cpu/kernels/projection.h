#pragma once

// A matrix product over all threads. Rows come in tiles, each for one matrix of a stack: a mixture
// of experts groups its tokens by expert, and a linear layer has a stack of one.

#include <span>
#include <string>

#include "backends/cpu/kernels/kernels.h"

namespace nybble::cpu {

// Larger batches go through in several passes, which bounds the workspace.
constexpr int64_t kPassTokens = 1024;

struct Tile {
  int64_t matrix;
  int64_t first_row;
  int64_t rows;
};

// Cuts a run of rows into tiles of nearly equal size, and returns the end of those written.
Tile* append_tiles(Tile* tiles, int64_t matrix, int64_t first_row, int64_t rows);

// Asks `plan` for the weights' layout, and adds the product to its summary.
Projection plan_projection(const Problem& problem, const InstructionSet& set, int slot,
                           int gate_slot, Activation activation, Plan& plan);

// For one matrix, and for one row through it.
double packed_bytes(const Projection& projection);
double flops_per_row(const Projection& projection);

struct ProjectionArrays {
  const float* x;
  const int32_t* x_rows;     // The row of x that each row takes; null for its own.
  const float* row_factors;  // Multiply each row's input; may be null.
  const std::byte* matrices;
  const float* bias;
  const float* gate_bias;
  std::byte* staged;  // Scratch, of staged_row_bytes() for each row.
  float* y;
};

void project(const Cores& cores, const Projection& projection, std::span<const Tile> tiles,
             const ProjectionArrays& arrays);

}  // namespace nybble::cpu
