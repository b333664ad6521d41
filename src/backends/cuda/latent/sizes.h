#pragma once

#include <cstdint>

#include "graph/ops/latent_heads.h"

namespace nybble::cuda {

constexpr const char* kLatentHeads = "cuda.latent_heads";
constexpr const char* kFewHeadLinear = "cuda.head_linear.few";

struct LatentHeadsSizes {
  static constexpr int kThreads = 128;  // One for each of a block's outputs.
  static constexpr int kMostBlockTokens = 64;
  static constexpr int kTokensAtOnce = 4;

  LatentHeadsOp op;
  int64_t tokens = 0;
  int64_t key_columns = 0;
  int block_tokens = 0;  // A multiple of kTokensAtOnce.
};

struct FewHeadLinearSizes {
  static constexpr int kWarps = 8;  // One for each of a block's outputs.
  static constexpr int kMostDepth = 512;
  static constexpr int kBlockTokens = 8;

  int tokens = 0;
  int heads = 0;
  int width = 0;  // Of an input head.
  int depth = 0;
  int outputs = 0;
};

}  // namespace nybble::cuda
