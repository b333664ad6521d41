#pragma once

// What the recurrent kernels' plans hand to their launches. Both kernels keep a slot as the states
// [head, value, key], then the history [row, channel].

#include <cstdint>

#include "core/numeric.h"
#include "graph/ops/recurrent.h"

namespace nybble::cuda::recurrent {

constexpr int kKeys = 128;  // Smaller keys are padded to this size with zeros.

// The step kernel: a cluster of blocks holds the states of a group of heads.
constexpr int kMostClusterBlocks = 8;
constexpr int kStepThreads = 2 * kKeys;  // One for each element of q and k.
constexpr int kStepBlocksPerProcessor = 2;
constexpr int kNarrowValues =
    64;  // Of a block. Narrow ones spread few states over more processors.
constexpr int kWideValues = 128;

// The chunked kernel: a block holds the state of a slice of one head's values.
constexpr int kChunkRows = 16;
constexpr int kSliceValues = 64;

// A chunk's rows of some channels in bf16, as the 8 x 8 matrices that a warp loads.
template <int kChannels>
struct alignas(16) Tile {
  uint16_t at[2][kChannels][kChunkRows / 2];
};

struct GroupChunk {
  Tile<kKeys> queries;
  Tile<kKeys> keys;
};

// How a head's rows within a chunk act on each other. With the state S from before the chunk:
//
//   u = solve (v - recall S k)    what each row adds; only the delta rule recalls
//   y = read S q + mix u
//   S = decay S + (keep u)^T k
struct HeadChunk {
  Tile<kChunkRows> solve;
  Tile<kChunkRows> mix;
  float recall[kChunkRows];
  float read[kChunkRows];
  float keep[kChunkRows];
  float decay;
};

struct Sizes {
  RecurrentOp op;
  int rows = 0;
  int width = 0;  // Of x.
  int sequences = 0;
  int cluster_blocks = 0;
  int sequences_at_once = 0;

  constexpr int group_values() const { return op.group_heads() * op.value_size; }
  constexpr int block_values() const { return ceil_div(group_values(), cluster_blocks); }
  constexpr int slices() const { return ceil_div(op.value_size, kSliceValues); }

  // Numbers the chunks of all sequences without a sum over them, leaving some numbers unused.
  static constexpr int first_chunk(int sequence, int first_row) {
    return first_row / kChunkRows + sequence;
  }
  constexpr int64_t chunks() const { return first_chunk(sequences, rows); }

  // The workspace holds these three arrays, each with the chunk as its first axis.
  constexpr int64_t group_bytes() const {
    return chunks() * op.groups * int64_t{sizeof(GroupChunk)};
  }
  constexpr int64_t head_bytes() const { return chunks() * op.heads * int64_t{sizeof(HeadChunk)}; }
  constexpr int64_t slice_bytes() const {
    return chunks() * op.heads * slices() * int64_t{sizeof(Tile<kSliceValues>)};
  }
};

}  // namespace nybble::cuda::recurrent
