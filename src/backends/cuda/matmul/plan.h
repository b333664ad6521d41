#pragma once

// What the plans of linear layers and experts hand to their launches. A linear layer is one matrix
// product; experts are two, between routing and a weighted sum.

#include <cstdint>

#include "backends/cuda/matmul/decoder.h"
#include "backends/cuda/ops/sizes.h"
#include "graph/ops/moe.h"
#include "graph/ops/quantize.h"
#include "nybble/options.h"
#include "nybble/tensor.h"

namespace nybble::cuda {

constexpr const char* kLinearStream = "cuda.linear.stream";
constexpr const char* kLinearTiled = "cuda.linear.wgmma";
constexpr const char* kMoeStream = "cuda.moe.stream";
constexpr const char* kMoeTiled = "cuda.moe.wgmma";
constexpr const char* kMoeOverlapped = "cuda.moe.wgmma.overlap";
constexpr const char* kLinearPortable = "cuda.linear.mma";
constexpr const char* kMoePortable = "cuda.moe.mma";
constexpr const char* kMoePortableOverlapped = "cuda.moe.mma.overlap";
constexpr const char* kLinearScaled = "cuda.linear.fp4";
constexpr const char* kMoeScaled = "cuda.moe.fp4";
constexpr const char* kLinearLibrary = "cuda.linear.cublaslt";
constexpr const char* kEmbedding = "cuda.embedding";

// Rows of activations are read 16 bytes at a time.
constexpr int kPieceBytes = 16;
constexpr int aligned_bf16_columns(int columns) { return round_up(columns, kPieceBytes / 2); }

constexpr int kMaxTopK = 32;
constexpr int kMaxExpertGroups = 32;
constexpr int kMaxExperts = 2048;

// The few-token kernel.
constexpr int kStreamWarps = 16;
constexpr int kStreamMaxStages = 3;
constexpr int kStreamMaxTokens = 16;  // Per thread block.
constexpr int kStreamMaxPairs = 128;  // Of a token and one of its experts.
constexpr int kStreamMaxExperts = 512;
constexpr int kStreamBookBytes = 4352;
constexpr int stream_stage_chunks(int slot_bits) { return 16 / slot_bits; }
constexpr int kStreamMostStageBytes = 2560;  // Of one warp: 2,048 of codes, and their scales.
// Activations arrive in bf16, and are quantized where they lie.
constexpr int staged_chunk_bytes(Mma mma) { return kChunkInputBytes * slot_columns(mma); }
// The odd piece spreads the rows over the banks.
constexpr int staged_row_bytes(const PackedShape& shape) {
  return shape.chunks * staged_chunk_bytes(shape.mma) + kPieceBytes;
}
constexpr int stream_partial_bytes(int tokens) {
  return kStreamWarps * kPanelRows * round_up(tokens, 8) * 4;
}

// The wgmma kernel.
constexpr int kTilePanels = 16;
constexpr int kTileMaxTokens = 128;
constexpr int kTiledMaxStages = 12;
constexpr int kTiledStaticBytes = 15 * 1024;
constexpr int kSwizzleBytes = 1024;
constexpr int tiled_stage_bytes(int chunk_bytes, int tile_tokens, int stage_chunks) {
  return round_up(stage_chunks * (tile_tokens * kChunkInputBytes + kTilePanels * chunk_bytes),
                  kSwizzleBytes);
}

// Small tiles of 4-bit experts are bound by their decoding, so two light blocks share each
// multiprocessor.
constexpr int kLightMaxTokens = 32;
constexpr int kLightStaticBytes = 11 * 1024 + 256;

// The many-token kernel of every other card, which has fewer registers for a tile.
constexpr int kPortableMaxTokens = 80;
constexpr int kPortableStaticBytes = 12800 + 256;

// For block-scaled tensor cores, a token's chunk is its codes and a piece for their scales.
constexpr int block_record_bytes(Format format) {
  return kChunkSlots / (format == Format::nvfp4 ? 2 : 1) + kPieceBytes;
}

// One matrix product, and how it is launched.
struct Product {
  PackedShape weights;
  int matrices = 1;
  int features = 0;        // Outputs per token.
  int columns = 0;         // Inputs per token.
  Mma x_type = Mma::bf16;  // Of those, in memory.
  int x_row_bytes = 0;     // Padded with zeros to whole pieces.
  bool gated = false;
  Activation activation = Activation::none;
  // Unless the format is fp32, x is encoded like this, for block-scaled tensor cores.
  QuantizeOp x_blocks{Format::fp32};
  float x_step = 1;         // Of an input that arrives as codes.
  OutputRounding rounding;  // Only what the main loop's own epilogue does.

  bool portable = false;  // The kernel uses nothing that sm_80 lacks.
  bool light = false;
  int blocks = 0;        // None if the product is cuBLASLt's.
  int block_tokens = 0;  // The most that a thread block takes at a time.
  int stages = 0;
  int stage_chunks = 0;
  int shared_bytes = 0;
  int prefetch_bytes = 0;  // Of each panel of a block's first tile, while it waits.
  // A linear layer with too few tiles for the card is also cut along its columns.
  int splits = 1;
  int split_chunks = 0;

  constexpr bool block_scaled() const { return x_blocks.format != Format::fp32; }
};

// Where one split's sums of 8 tokens and a panel start, counted in a lane's fours.
constexpr int64_t split_sums_index(const Product& product, int token_octet, int panel, int split) {
  return ((int64_t{token_octet} * product.weights.panels + panel) * product.splits + split) * 32;
}

// Offsets into the workspace of a product's input, if it has to be padded or quantized.
struct ConvertedInput {
  bool needed = false;
  int64_t rows = 0;
  int64_t scales = 0;
};

// Offsets into the workspace. A pair is a token with one of its experts: token * top_k + rank.
struct MatmulWorkspace {
  ConvertedInput x;
  ConvertedInput hidden_x;
  int64_t library = 0;         // See LibraryWorkspace.
  int64_t split_sums = 0;      // See split_sums_index.
  int64_t unrounded = 0;       // bf16 [tokens, features]
  int64_t hidden = 0;          // bf16 [pairs, aligned features]
  int64_t expert_outputs = 0;  // bf16 [pairs, aligned features]
  int64_t pair_shares = 0;     // f32 [pairs]
  int64_t pair_experts = 0;    // i32 [pairs]
  int64_t pair_rows = 0;       // i32 [pairs]: each pair's row once they are sorted by expert
  int64_t row_tokens = 0;      // i32 [pairs]: the inverse, as tokens
  int64_t row_gains = 0;       // f32 [pairs]: what multiplies each sorted row of x
  int64_t tiles = 0;           // TokenTile [], after one whose `count` is their number
};

// Each expert's count of tokens has a cache line to itself, or the atomics would queue.
constexpr int kCounterStride = 32;

struct MatmulPlan {
  constexpr bool rounds_apart() const { return rounding.op.format != Format::fp32; }

  int tokens = 0;
  DType output_dtype = DType::bf16;
  Product first;
  MatmulWorkspace workspace;
  // Unless its format is fp32, a launch of its own rounds the first product's output.
  QuantizeSizes rounding{.op = {Format::fp32}};
  float norm_epsilon = 0;  // Of an absorbed norm.

  // Experts only.
  Product second;
  int experts = 0;
  MoeOp moe;
  // The second product starts on a tile once this many warps of the first have finished it. If 0,
  // it waits for the whole of the first.
  int tile_arrivals = 0;
};

constexpr int tile_arrivals(const Product& first) {
  return ceil_div(first.weights.panels, kTilePanels) * kTilePanels / 2;
}

struct EmbeddingPlan {
  PackedShape table;
  int64_t ids = 0;
  int rows = 0;
  int columns = 0;
  int first_id = 0;
};

}  // namespace nybble::cuda
