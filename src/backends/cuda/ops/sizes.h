#pragma once

// What the small ops' plans hand to their launches.

#include <cstdint>

#include "graph/ops/binary.h"
#include "graph/ops/quantize.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/rope.h"
#include "nybble/options.h"
#include "nybble/tensor.h"
#include "runtime/kernel.h"

namespace nybble::cuda {

constexpr int kOctet = 8;  // The elements that a thread takes at a time.

// An op whose outputs do not depend on each other, seen as a matrix that threads stride over.
struct MapSizes {
  static constexpr int kThreads = 256;

  int64_t rows = 0;
  int64_t columns = 0;
  int blocks = 0;
};

MapSizes map_over(const Problem& problem, int64_t rows, int64_t columns, int width = kOctet);

struct CastSizes {
  MapSizes map;
  DType from;
  DType to;
};

struct BinarySizes {
  MapSizes map;  // A row is one period of b.
  BinaryOp::Kind kind;
};

struct ActivateSizes {
  MapSizes map;
  Activation activation;
};

struct SigmoidGateSizes {
  MapSizes map;
  DType gate_dtype;
  bool whole_row;
};

struct RopeSizes {
  MapSizes map;  // A row is a head, and a column a pair.
  RopeOp rope;
  int64_t heads;
  int head_size;
  int frequencies;
};

// A gather from `source_rows` rows, for take_rows and feed_tokens.
struct GatherSizes {
  MapSizes map;
  int64_t source_rows;
  DType dtype;
};

// A concat's parameters are an array of these, one per input.
struct PartSizes {
  MapSizes map;
  int64_t first_column;
  int64_t joined_columns;
  DType dtype;
};

// An op that reduces over rows. A team of threads takes a row; small teams share a block.
struct TeamSizes {
  int64_t rows = 0;
  int64_t columns = 0;
  int team_threads = 0;  // A power of two.
  int block_threads = 0;

  int64_t blocks() const { return (rows * team_threads + block_threads - 1) / block_threads; }
};

TeamSizes teams_for(const Operand& x, const Device& device);

struct NormSizes {
  static constexpr int kWholeOctets = 4;
  static constexpr int kMostWholeThreads = 256;

  TeamSizes teams;
  RmsNormOp op;
  bool whole;  // A team holds its row in registers, up to kWholeOctets whole octets a thread.
};

struct QuantizeSizes {
  TeamSizes teams;
  QuantizeOp op;
  DType dtype;
};

struct SampleSizes {
  static constexpr int kThreads = 1024;
  static constexpr int kMostBlocks = 8;  // The largest cluster that every card with clusters has.

  int rows = 0;
  int vocabulary = 0;
  int cluster_blocks = 0;  // Share a row.
  int warp_tokens = 0;     // Each warp has a run of this many, a multiple of kOctet.
};

// For adjust_logits and logprobs.
struct LogitSizes {
  static constexpr int kThreads = 1024;
  static constexpr int kAdjustedTokens = 8 * kThreads;  // By one block.

  int rows = 0;
  int vocabulary = 0;
};

}  // namespace nybble::cuda
