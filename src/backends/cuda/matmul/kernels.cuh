#pragma once

// The steps that linear layers and experts are made of. Each only enqueues.

#include <cstdint>

#include "backends/cuda/matmul/product.cuh"
#include "backends/cuda/matmul/routing.cuh"
#include "backends/cuda/matmul/schedule.h"
#include "runtime/kernel.h"

namespace nybble::cuda {

// Pads bf16 rows that are `stride` columns apart for `product`, and if it takes 8 bits, quantizes
// each with a scale of its own.
void convert_rows(const Product& product, const void* x, int rows, int stride, std::byte* converted,
                  float* scales, Stream stream);

// The operands of a norm of a linear layer's input, if `gain` is not null. See RmsNormOp.
struct InputNorm {
  const float* gain = nullptr;
  const void* residual = nullptr;
  const void* extra = nullptr;
  const float* extra_gate = nullptr;
  void* normed = nullptr;
  void* sum = nullptr;
  float epsilon = 0;
  float share = 0;  // One over the number of columns.
};

// The same for a block-scaled product. The rows are already rounded, and each gets a gain.
void encode_records(const Product& product, const void* x, int rows, int stride, std::byte* records,
                    float* gains, Stream stream);

// The few-token kernel. For experts it routes the tokens and finds the pairs' shares itself, and
// both products write one row per pair.
void stream_linear(const ProductArgs& args, int tokens, const InputNorm& norm, Stream stream);
void stream_first_product(const ProductArgs& args, int tokens, const Router& router, Stream stream);
void stream_second_product(const ProductArgs& args, int tokens, const Router& router,
                           Stream stream);

// The many-token kernels' work.
struct TileList {
  int tokens = 0;                // Of a linear layer, whose tiles follow from that.
  TokenTile* tiles = nullptr;    // Of experts; see MatmulWorkspace.
  const int* x_rows = nullptr;   // Where each row of the tiles is in x, unless at its own place.
  float4* split_sums = nullptr;  // Takes the place of the output, if the product is split.
  bool counts_arrivals = false;
  int awaited_arrivals = 0;  // If not 0, each tile waits for these, and not for the kernel before.
};

void multiply_tiles(const ProductArgs& args, const TileList& list, Stream stream);
// What that calls for a portable product, and for a block-scaled one.
void multiply_portable_tiles(const ProductArgs& args, const TileList& list, Stream stream);
void multiply_scaled_tiles(const ProductArgs& args, const TileList& list, Stream stream);

// A whole linear layer, from bf16 rows that are already rounded. See LibraryWorkspace.
void multiply_by_library(ProductArgs args, int tokens, std::byte* workspace, Stream stream);

// Adds the sums of a linear layer's splits, in their order, and finishes them.
void finish_splits(const ProductArgs& args, int tokens, const float4* split_sums, Stream stream);

// The pairs in the order of their experts; see MatmulWorkspace.
struct SortedPairs {
  int* counters = nullptr;
  int* pair_experts = nullptr;
  int* pair_rows = nullptr;
  int* row_tokens = nullptr;
  float* row_gains = nullptr;  // Null if they would all be 1.
  TokenTile* tiles = nullptr;
};

// Leaves the counters for combine_experts to clear. `token_scales` may be null.
void route_and_sort(const Router& router, int tokens, int tile_tokens, const float* token_scales,
                    const SortedPairs& sorted, Stream stream);

// Sums each token's weighted expert outputs, in the order of their rank. If `sorted` is empty, the
// rows are in the order of the pairs.
void combine_experts(const Router& router, const SortedPairs& sorted,
                     const uint16_t* expert_outputs, int tokens, int columns, uint16_t* out,
                     Stream stream);

void look_up_rows(const Plan& plan, const LaunchArgs& args);

}  // namespace nybble::cuda
