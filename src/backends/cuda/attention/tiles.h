#pragma once

// Attention for many rows, with or without a cache, as the kernels that cut it into tiles of
// queries see it. For host and device code.

#include <algorithm>
#include <climits>
#include <cstdint>

#include "backends/cuda/attention/schedule.h"
#include "graph/ops/dense_attention.h"

namespace nybble::cuda::attention {

struct Sequence {
  Range rows;
  int first_position = 0;  // Of its first row.
  int first_key_row = 0;   // Without a cache.
  int keys = INT_MAX;
};

// Keys or values. A page is found by its number in a cache, and otherwise by its first row.
struct KeyArray {
  const uint8_t* first = nullptr;
  uint32_t number_bytes = 0;
  uint32_t head_bytes = 0;
  uint32_t token_bytes = 0;

  constexpr const uint8_t* page(int number, int kv_head) const {
    return first + (uint64_t{static_cast<uint32_t>(number)} * number_bytes + kv_head * head_bytes);
  }
};

// Added to the scores. Its strides are in elements, and 0 along the axes that it lacks.
struct Mask {
  const float* first = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
};

// A sequence's queries of one KV head are numbered by token, then by head, and cut into tiles.
struct QueryTile {
  Sequence sequence;
  int index = 0;  // The sequence's.
  int kv_head = 0;
  Range queries;  // Empty for a slot without a tile.
  Range seen_by_any;
  Range seen_by_all;

  // Those with its keys; at least one.
  constexpr Range pages() const {
    return {page_of(seen_by_any.begin), page_of(std::max(seen_by_any.end - 1, 0)) + 1};
  }
};

struct TiledAttention {
  AttentionOp op;  // The heads, the scales, the window and the chunks.
  bool causal = true;
  OutputRounding rounding;
  int rows = 0;
  int sequences = 0;
  int tile_rows = 0;
  int tile_columns = 0;
  int resident_blocks = 0;  // The wgmma kernel's grid.

  // With a cache.
  const int32_t* spans = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* page_table = nullptr;
  int table_pages = 0;
  const float* sinks = nullptr;

  // Without one: a batch of equal entries, each of which `bounds` may cut into sequences.
  int entry_rows = 0;
  int entry_keys = 0;
  int entry_sequences = 0;
  const int32_t* bounds = nullptr;
  Mask mask;

  const uint16_t* queries = nullptr;
  int query_columns = 0;  // From one row to the next.
  KeyArray keys;
  KeyArray values;
  void* output = nullptr;
  uint32_t* tickets = nullptr;

  constexpr int group() const { return op.heads / op.kv_heads; }
  constexpr bool is_ragged() const { return entry_sequences != 1; }

  constexpr Sequence sequence(int index) const {
    if (entry_sequences == 0) {
      const int first = spans[2 * index];
      const int count = spans[2 * index + 1];
      return {{first, first + count}, count == 0 ? 0 : positions[first]};
    }
    const int entry = index / entry_sequences;
    const int first = entry * entry_rows;
    if (entry_sequences == 1)
      return {{first, first + entry_rows}, 0, entry * entry_keys, entry_keys};
    const int32_t* pair = bounds + index % entry_sequences;
    const int begin = std::min(std::max(pair[0], 0), entry_rows);
    const int end = std::min(std::max(pair[1], begin), entry_rows);
    return {{first + begin, first + end}, 0, first + begin, end - begin};
  }

  // In a ragged batch, tiles get slots that follow from their sequence's own rows, so that no
  // kernel needs a running sum over the batch. At most one slot a sequence stays empty.
  constexpr Range slots_of(int index, Range own_rows) const {
    const int count = ceil_div(own_rows.size() * group(), tile_rows);
    const int first = is_ragged() ? own_rows.begin * group() / tile_rows + index : index * count;
    return {first, first + count};
  }
  constexpr int slots() const {
    return is_ragged() ? rows * group() / tile_rows + sequences
                       : sequences * ceil_div(entry_rows * group(), tile_rows);
  }
  constexpr int tiles() const { return slots() * op.kv_heads; }
  // Later slots have more keys, so they come first.
  constexpr int slot_of(int tile) const { return slots() - 1 - tile / op.kv_heads; }

  // Tile number `tile`, whose slot belongs to sequence `index`.
  constexpr QueryTile tile_in(int index, int tile) const {
    const Sequence own = sequence(index);
    const int first = (slot_of(tile) - slots_of(index, own.rows).begin) * tile_rows;
    QueryTile made{own,
                   index,
                   tile % op.kv_heads,
                   {first, std::min(first + tile_rows, own.rows.size() * group())}};
    const Range earliest = seen_by(made, 0);
    const Range latest = seen_by(made, made.queries.size() - 1);
    made.seen_by_any = {earliest.begin, latest.end};
    made.seen_by_all = {latest.begin, earliest.end};
    return made;
  }

  // Of a tile's query number `query`.
  constexpr int token(const QueryTile& tile, int query) const {
    return static_cast<uint32_t>(tile.queries.begin + query) / static_cast<uint32_t>(group());
  }
  constexpr int head(const QueryTile& tile, int query) const {
    return (tile.kv_head - token(tile, query)) * group() + tile.queries.begin + query;
  }
  constexpr int64_t offset(const QueryTile& tile, int query, int row_columns) const {
    return int64_t{tile.sequence.rows.begin + token(tile, query)} * row_columns +
           head(tile, query) * op.head_size;
  }
  constexpr Range seen_by(const QueryTile& tile, int query) const {
    const int position = tile.sequence.first_position + token(tile, query);
    return {op.first_visible(position),
            causal ? std::min(position + 1, tile.sequence.keys) : tile.sequence.keys};
  }

  // What KeyArray finds a page by. One past the tile's last may give any other.
  constexpr int page_number(const QueryTile& tile, int page) const {
    if (page_table == nullptr) return tile.sequence.first_key_row + page * kPage;
    return page_table[int64_t{tile.index} * table_pages + std::min(page, tile.pages().end - 1)];
  }
};

// What the dense op's plans hand to their launches.
struct DenseSizes {
  DenseAttentionOp op;
  TiledAttention tiled;  // Without its addresses.
  int query_columns = 0;
  int key_columns = 0;
  int value_columns = 0;
  int64_t table_stride = 0;  // From one entry's cosines to the next one's.

  // Of a row of the workspace, which holds the turned queries and keys.
  constexpr int turned_columns() const { return (op.heads + op.kv_heads) * op.head_size; }
};

// The same for the paged op.
struct PrefillSizes {
  Sizes sizes;
  TiledAttention tiled;
};

}  // namespace nybble::cuda::attention
