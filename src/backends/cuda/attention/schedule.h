#pragma once

// Which thread block takes which queries and keys, and where the cache holds them. For host and
// device code.

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/numeric.h"
#include "graph/ops/attention.h"

namespace nybble::cuda::attention {

constexpr int kPage = static_cast<int>(kPageTokens);
constexpr int kWarps = 4;
constexpr int kMmaRows = 16;
constexpr int kChunk = 8;  // The elements that one copy moves; a head is a whole number of these.

// Kernels are compiled for these head sizes, and pad a smaller head with zeros.
constexpr std::array kTileColumns{64, 96, 128, 256};
constexpr int kLatentColumns = 576;

// How a kernel lays out its shared memory: queries, then a ring whose stages hold a page's keys and
// a page's values in turn.
struct Tiling {
  int columns;
  int query_rows;
  int stages;

  // The padding puts the eight rows that ldmatrix reads in different banks.
  constexpr int row_elements() const { return columns + kChunk; }
  constexpr int shared_bytes() const { return (query_rows + stages * kPage) * row_elements() * 2; }
};

// Ahead of the queries, each warp has a row for a fresh key, and further on one for its value. A
// ring of about 64 KiB keeps enough bytes in flight for one block to feed its processor, and lets
// three share one.
constexpr Tiling decode_tiling(int columns) {
  return {columns, 2 * kWarps + kMmaRows, std::min(512 / columns, 7)};
}

// Two tiles of rows a warp halve its loads of keys and values, where the sums fit its registers.
constexpr Tiling prefill_tiling(int columns) {
  return {columns, kWarps * kMmaRows * (columns > 128 ? 1 : 2), 2};
}

// At 128 columns, no register is left for adding a mask.
constexpr bool takes_mask(int columns) { return columns != 128; }

// One stage, which serves both products. A second block on the processor hides its latency.
constexpr Tiling latent_tiling(int columns) { return {columns, kMmaRows, 1}; }

// The wgmma kernel's shared memory: two tiles of queries, then a ring whose stages hold a step's
// keys and its values in turn.
struct WarpgroupTiling {
  static constexpr int kSlabColumns = 64;

  int columns;
  int consumers;  // Warpgroups.
  int keys;       // Of a step.
  int stages;

  constexpr int rows() const { return consumers * kWarps * kMmaRows; }
  constexpr int threads() const { return (1 + consumers) * kWarps * 32; }
  constexpr int slabs() const { return ceil_div(columns, kSlabColumns); }
  constexpr int buffer_bytes() const { return rows() * slabs() * kSlabColumns * 2; }
  constexpr int stage_bytes() const { return keys * slabs() * kSlabColumns * 2; }
  constexpr int shared_bytes() const { return 2 * buffer_bytes() + stages * stage_bytes() + 512; }
};

constexpr std::array kWarpgroupTilings{
    WarpgroupTiling{64, 2, 128, 10}, WarpgroupTiling{80, 2, 128, 5}, WarpgroupTiling{96, 2, 128, 5},
    WarpgroupTiling{128, 2, 128, 5}, WarpgroupTiling{256, 2, 64, 3}};

struct Range {
  int begin = 0;
  int end = 0;

  constexpr int size() const { return end - begin; }
  constexpr bool contains(int x) const { return x >= begin && x < end; }
};

// What a plan hands to its launch.
struct Sizes {
  AttentionOp op;
  int frequencies = 0;
  int rows = 0;
  int sequences = 0;
  int table_pages = 0;
  int tile_columns = 0;
  int splits = 1;  // Decode: the blocks that share one row's keys.

  constexpr int group() const { return op.heads / op.kv_heads; }
  constexpr int group_tiles() const { return ceil_div(group(), kMmaRows); }

  // Each offset is one widening product and a 32-bit rest, which is the cheapest on a GPU.
  constexpr int qkv_columns() const { return (op.heads + op.cached_heads()) * op.head_size; }
  constexpr int64_t qkv_offset(int row, int head) const {
    return int64_t{row} * qkv_columns() + head * op.head_size;
  }
  constexpr int64_t output_offset(int row, int head) const {
    return int64_t{row * op.heads + head} * op.head_size;
  }

  constexpr int token_bytes() const { return op.head_size * op.cached_bytes(); }
  // A page is [kv head, keys then values, token, element]. The offset is in bytes.
  constexpr int64_t cache_offset(int page, int kv_head, bool values) const {
    const int part_bytes = kPage * token_bytes();
    const int part = op.keys_are_values ? kv_head : 2 * kv_head + (values ? 1 : 0);
    return int64_t{page} * (op.cached_heads() * part_bytes) + part * part_bytes;
  }

  // A split's result for one head: the weighted sum of values, then its largest score and the sum
  // of its weights, padded to 16 bytes.
  constexpr int partial_floats() const { return op.head_size + 4; }
  constexpr int partial_offset(int row, int head, int split) const {
    return ((row * op.heads + head) * splits + split) * partial_floats();
  }
};

struct HeadLinearSizes {
  static constexpr int kTile = 32;  // A block's tokens, and its outputs.

  bool transposed;
  int tokens;
  int heads;
  int width;  // Of an input head.
  int depth;
  int outputs;
};

constexpr int page_of(int position) { return static_cast<uint32_t>(position) / kPage; }

// The part of `positions` that lies in `page`, counted from the page's start.
constexpr Range within_page(Range positions, int page) {
  return {std::max(positions.begin - page * kPage, 0),
          std::min(positions.end - page * kPage, +kPage)};
}

// A block takes the pages begin, begin + step, ... of a sequence.
struct Pages {
  int begin = 0;
  int end = 0;
  int step = 1;
};

// Decode: the keys that one row sees. Those of this step are fresh, and come from the input and not
// from the cache.
struct RowKeys {
  // As `earlier_rows`: none is fresh, since the append kernel has run.
  static constexpr int kAllCached = -1;

  Range cached;
  Range fresh;

  constexpr RowKeys(const AttentionOp& op, int position, int earlier_rows)
      : cached{op.first_visible(position),
               std::max(position - earlier_rows, op.first_visible(position))},
        fresh{cached.end, position + 1} {}

  constexpr Pages dealt_to(int split, int splits) const {
    return {page_of(cached.begin) + split, cached.size() == 0 ? 0 : page_of(cached.end - 1) + 1,
            splits};
  }
  // The last split has the fewest pages.
  static constexpr bool takes_fresh(int split, int splits) { return split == splits - 1; }
};

}  // namespace nybble::cuda::attention
