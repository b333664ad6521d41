#pragma once

// What the tiled kernels share: finding a tile of queries, and writing its results.

#include "backends/cuda/attention/flash.cuh"
#include "backends/cuda/attention/tiles.h"

namespace nybble::cuda::attention {

void launch_tiles(const TiledAttention& args, Stream stream);
void launch_warpgroup_tiles(const TiledAttention& args, Stream stream);

// The whole warp calls this.
NYBBLE_DEVICE QueryTile find_tile(const TiledAttention& args, int tile) {
  const int slot = args.slot_of(tile);
  if (!args.is_ragged()) return args.tile_in(slot / (args.slots() / args.sequences), tile);
  int found = -1;
#pragma unroll 1
  for (int index = lane_index(); index < args.sequences; index += kWarpThreads) {
    if (args.slots_of(index, args.sequence(index).rows).contains(slot)) found = index;
  }
  found = __reduce_max_sync(kAllLanes, found);
  return found < 0 ? QueryTile{} : args.tile_in(found, tile);
}

// Writes eight columns of a result from element `offset` on. Two neighbouring lanes hold a block of
// 16 columns.
NYBBLE_DEVICE void write_chunk(const TiledAttention& args, int64_t offset, uint4 chunk) {
  write_rounded<Format::nvfp4, Format::fp8>(args.rounding, {chunk.x, chunk.y, chunk.z, chunk.w},
                                            args.output, offset);
}

}  // namespace nybble::cuda::attention
