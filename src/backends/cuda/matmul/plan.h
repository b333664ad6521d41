#pragma once

// What the plans of linear layers and experts hand to their launches. A linear layer is one matrix
// product; experts are two, between routing and a weighted sum.

#include <cstdint>

#include "backends/cuda/matmul/decoder.h"
#include "nybble/options.h"
#include "nybble/tensor.h"

namespace nybble::cuda {

constexpr const char* kLinearStream = "cuda.linear.stream";
constexpr const char* kLinearTiled = "cuda.linear.wgmma";
constexpr const char* kMoeStream = "cuda.moe.stream";
constexpr const char* kMoeTiled = "cuda.moe.wgmma";
constexpr const char* kEmbedding = "cuda.embedding";

// Rows of activations are read 16 bytes at a time.
constexpr int kRowAlignment = 8;
constexpr int kMaxTopK = 32;
constexpr int kMaxExperts = 2048;

// The few-token kernel.
constexpr int kStreamWarps = 16;
constexpr int kStreamMaxStages = 8;
constexpr int kStreamMaxTokens = 16;       // Per thread block of a linear layer.
constexpr int kStreamMaxRoutedTokens = 8;  // One tensor-core tile.
constexpr int kStreamMaxPairs = 32;        // Of a token and an expert: one per lane.
constexpr int kStreamMaxExperts = 512;
constexpr int stream_stage_chunks(int code_bits) { return 16 / code_bits; }
// The odd 16 bytes spread the rows over the banks.
constexpr int staged_row_bytes(int chunks) { return chunks * kChunkColumns * 2 + 16; }
constexpr int stream_partial_bytes(int tokens) {
  return kStreamWarps * kPanelRows * round_up(tokens, 8) * 4;
}
constexpr int kStreamStaticBytes = 2048;

// The wgmma kernel.
constexpr int kTilePanels = 16;
constexpr int kTileMaxTokens = 128;
constexpr int kTiledMaxStages = 12;
constexpr int kTiledStaticBytes = 13 * 1024;
constexpr int kSwizzleBytes = 1024;
constexpr int tiled_stage_bytes(int chunk_bytes, int tile_tokens, int stage_chunks) {
  return round_up(stage_chunks * (tile_tokens * kChunkColumns * 2 + kTilePanels * chunk_bytes),
                  kSwizzleBytes);
}

// One matrix product, and how it is launched.
struct Product {
  PackedShape weights;
  int features = 0;  // Outputs per token.
  int columns = 0;   // Inputs per token.
  bool gated = false;
  Activation activation = Activation::none;

  int blocks = 0;
  int block_tokens = 0;  // The most that a thread block takes at a time.
  int stages = 0;
  int stage_chunks = 0;
  int shared_bytes = 0;
  int knob = 0;
};

// Offsets into the workspace.
struct MatmulWorkspace {
  int64_t padded_x = 0;        // bf16 [tokens, aligned columns], if x's own rows are not aligned
  int64_t hidden = 0;          // bf16 [pairs, aligned features]
  int64_t expert_outputs = 0;  // bf16 [pairs, aligned features]
  int64_t pair_weights = 0;    // f32 [pairs]
  int64_t pair_experts = 0;    // i32 [pairs]
  int64_t pair_rows = 0;       // i32 [pairs]: each pair's row once they are sorted by expert
  int64_t row_tokens = 0;      // i32 [pairs]: the inverse, as tokens
  int64_t tiles = 0;           // TokenTile [], after one whose `count` is their number
};

// Each expert's count of tokens has a cache line to itself, or the atomics would queue.
constexpr int kCounterStride = 32;

struct MatmulPlan {
  int tokens = 0;
  DType output_dtype = DType::bf16;
  Product first;
  MatmulWorkspace workspace;

  // Experts only.
  Product second;
  int experts = 0;
  int top_k = 0;
  Routing routing = Routing::softmax_of_chosen;
};

struct EmbeddingPlan {
  PackedShape table;
  int64_t ids = 0;
  int rows = 0;
  int columns = 0;
};

}  // namespace nybble::cuda
