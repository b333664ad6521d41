#pragma once

// The steps that linear layers and experts are made of. Each only enqueues.

#include <cstdint>

#include "backends/cuda/matmul/product.cuh"
#include "backends/cuda/matmul/routing.cuh"
#include "backends/cuda/matmul/schedule.h"
#include "runtime/kernel.h"

namespace nybble::cuda {

// The few-token kernel. For experts it routes the tokens and weighs the pairs itself, and both
// products write one row per pair.
void stream_linear(const ProductArgs& args, int tokens, Stream stream);
void stream_experts(const ProductArgs& first, const ProductArgs& second, int tokens,
                    const Router& router, Stream stream);

// The wgmma kernel. For experts, row i of the output comes from row `x_rows[i]` of x, or from row i
// if that is null.
void tiled_linear(const ProductArgs& args, int tokens, Stream stream);
void tiled_experts(const ProductArgs& args, const TokenTile* tiles, const int* x_rows,
                   Stream stream);

// The pairs in the order of their experts; see MatmulWorkspace.
struct SortedPairs {
  int* counters = nullptr;
  int* pair_experts = nullptr;
  int* pair_rows = nullptr;
  int* row_tokens = nullptr;
  TokenTile* tiles = nullptr;
};

// Leaves the counters for combine_experts to clear.
void route_and_sort(const Router& router, int tokens, int tile_tokens, const SortedPairs& sorted,
                    Stream stream);

// Sums each token's weighted expert outputs, in the order of their rank. If `sorted` is empty, the
// rows are in the order of the pairs.
void combine_experts(const Router& router, const SortedPairs& sorted,
                     const uint16_t* expert_outputs, int tokens, int columns, uint16_t* out,
                     Stream stream);

void look_up_rows(const Plan& plan, const LaunchArgs& args);

}  // namespace nybble::cuda
