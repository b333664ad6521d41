#pragma once

// What the prefill kernels share: finding a tile of queries, and writing its results.

#include "backends/cuda/attention/flash.cuh"

namespace nybble::cuda::attention {

// The sequence that has a tile in `slot`, or -1.
NYBBLE_DEVICE int find_sequence(const Arguments& args, int slot, int tile_rows) {
  int found = -1;
  for (int sequence = lane_index(); sequence < args.sequences; sequence += kWarpThreads) {
    const int2 span = args.spans[sequence];
    if (slots_of(sequence, {span.x, span.x + span.y}, args.group(), tile_rows).contains(slot)) {
      found = sequence;
    }
  }
  return __reduce_max_sync(kAllLanes, found);
}

// Some of a sequence's queries of one KV head, numbered by token and then by head.
struct QueryTile {
  const Arguments& args;
  int sequence;  // -1 for an empty slot.
  int kv_head;
  int first_row;       // The sequence's.
  int first_position;  // The sequence's.
  Range queries;

  NYBBLE_DEVICE int position(int index) const {
    return first_position + (queries.begin + index) / args.group();
  }
  NYBBLE_DEVICE int head(int index) const {
    return kv_head * args.group() + (queries.begin + index) % args.group();
  }
  NYBBLE_DEVICE Bf16* in_output(int index) const {
    return args.output +
           args.output_offset(first_row + (queries.begin + index) / args.group(), head(index));
  }

  NYBBLE_DEVICE Range positions() const { return {position(0), position(queries.size() - 1) + 1}; }
  NYBBLE_DEVICE Range seen_by(int index) const {
    return args.visible({position(index), position(index) + 1});
  }
  NYBBLE_DEVICE Range seen_by_all() const {
    return {seen_by(queries.size() - 1).begin, seen_by(0).end};
  }
  NYBBLE_DEVICE Stretches pages(int step) const {
    const Range visible = args.visible(positions());
    return {page_of(visible.begin), page_of(visible.end - 1) + 1, step};
  }
};

// Later slots have more keys, so they come first. The whole warp calls this.
NYBBLE_DEVICE QueryTile find_tile(const Arguments& args, int index, int tile_rows) {
  const int slot = slot_count(args, tile_rows) - 1 - index / args.op.kv_heads;
  const int sequence = find_sequence(args, slot, tile_rows);
  if (sequence < 0) return {args, sequence};
  const int2 span = args.spans[sequence];
  const Range slots = slots_of(sequence, {span.x, span.x + span.y}, args.group(), tile_rows);
  const int first_query = (slot - slots.begin) * tile_rows;
  return {.args = args,
          .sequence = sequence,
          .kv_head = index % args.op.kv_heads,
          .first_row = span.x,
          .first_position = args.positions[span.x],
          .queries = {first_query, min(first_query + tile_rows, span.y * args.group())}};
}

// Passes a warp's results through its own rows of shared memory, so that they leave in whole
// sectors.
template <int kColumns, int kTiles, int kKeys>
NYBBLE_DEVICE void write_result(const QueryTile& tile, int first_index,
                                const WarpSoftmax<kColumns, kTiles, kKeys>& softmax,
                                Tile<kColumns> scratch) {
#pragma unroll
  for (int lane_row = 0; lane_row < softmax.kLaneRows; ++lane_row) {
    const float scale = __fdividef(tile.args.op.value_scale, softmax.total(lane_row));
    Bf16* own = scratch.row(softmax.row_of(lane_row));
#pragma unroll
    for (int octet = 0; octet < kColumns / 8; ++octet) {
      const float2 sum = softmax.sum_pair(lane_row, octet);
      *reinterpret_cast<uint32_t*>(own + 8 * octet + softmax.first_column()) =
          pack_bf16(sum.x * scale, sum.y * scale);
    }
  }
  __syncwarp();
#pragma unroll 1
  for (int lane_row = 0; lane_row < softmax.kLaneRows; ++lane_row) {
    const int index = first_index + softmax.row_of(lane_row);
    if (index >= tile.queries.size()) return;
    const Bf16* own = scratch.row(softmax.row_of(lane_row));
    Bf16* to = tile.in_output(index);
#pragma unroll 1
    for (int column = lane_index() % softmax.kRowLanes * kChunk; column < tile.args.op.head_size;
         column += softmax.kRowLanes * kChunk) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(own + column);
      uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      round_output(tile.args.op, pairs, 1);
      *reinterpret_cast<uint4*>(to + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
}

}  // namespace nybble::cuda::attention
