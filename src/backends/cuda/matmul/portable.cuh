#pragma once

// Many tokens without wgmma: persistent tiles of 256 weight rows by up to 80 tokens, on nothing
// that sm_80 lacks.
//
// Four warps fill the ring with cp.async, and run ahead from one tile into the next. Eight more
// each multiply two panels with all of the tile's tokens by mma.sync. How they do that for one
// chunk is the kernel's parameter, `Products`:
//
//   Decoder       of the weights, from which one is made for each tile
//   Sum           the type of the sums
//   kInputPieces  of 16 bytes, that a token's activations take for a chunk
//   multiply      adds a chunk's products to the sums of the first kTiles tiles of 8 tokens
//   finish        follows a tile's last chunk

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/tiles.cuh"

namespace nybble::cuda {

constexpr int kPortableSlabs = kPortableMaxTokens / kTileTokenStep;
constexpr int kRowPieces = kChunkInputBytes / kPieceBytes;

// A chunk in the ring, as one warp sees it.
struct StagedChunk {
  const std::byte* panels[kWarpPanels];
  uint32_t x;

  // A piece of a token's activations. Pieces are swizzled, to spread eight rows over the banks.
  NYBBLE_DEVICE uint32_t x_piece(int token, int piece) const {
    return x + token * kChunkInputBytes + (piece ^ token % 8) * kPieceBytes;
  }
  // What a lane gives to load_matrices for one step of the first slab.
  NYBBLE_DEVICE uint32_t x_step(int lane, int step) const {
    return x_piece(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
  }
};

// A panel's chunks are adjacent, so what a request brings into L2 beyond its own bytes is wanted
// next.
NYBBLE_DEVICE void copy_weights_async(uint32_t to, const std::byte* from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

// Eight threads share a panel, and a token in each slab of 16.
template <class Products>
NYBBLE_DEVICE void fetch_portable_tile(const TiledArgs& args,
                                       const typename Products::Decoder& decoder, const Work& work,
                                       const Ring& ring, RingPosition& position) {
  constexpr int kCodeBytes = Products::Decoder::kCodeBytes;
  constexpr int kInputBytes = Products::kInputPieces * kPieceBytes;
  static_assert(kGroupThreads == kRowPieces * kTilePanels && kTilePanels == kTileTokenStep);
  const ProductArgs& operands = args.operands;
  const Product& product = operands.product;
  const TokenTile& tile = work.tile;
  const int piece = threadIdx.x % kRowPieces;
  const int row = threadIdx.x / kRowPieces;
  const int first_chunk = work.first_chunk(product);
  const int chunk_bytes = decoder.chunk_bytes();

  const std::byte* x[kPortableSlabs];
#pragma unroll
  for (int slab = 0; slab < kPortableSlabs; ++slab) {
    const int index = tile.first + min(row + slab * kTileTokenStep, tile.count - 1);
    const int x_row = args.list.x_rows != nullptr ? args.list.x_rows[index] : index;
    x[slab] = operands.x + int64_t{x_row} * product.x_row_bytes;
  }
  int x_offset = first_chunk * kInputBytes + piece * kPieceBytes;
  // Rows past the tile's end, or the matrix's, keep what they held: no output depends on them.
  const int rows_left = piece < Products::kInputPieces ? tile.count - row : 0;
  const bool has_panel = work.first_panel + row < product.weights.panels;
  const bool has_scales = has_panel && kCodeBytes + piece * kPieceBytes < chunk_bytes;
  const std::byte* weights = operands.panel(tile.matrix, work.first_panel + row) +
                             first_chunk * chunk_bytes + piece * kPieceBytes;
  if (args.list.awaited_arrivals > 0) {
    wait_for_count(&args.list.tiles[1 + work.tile_index].arrivals, args.list.awaited_arrivals);
  }

#pragma unroll 1
  for (int left = held(work.chunks(product)); left > 0; left -= ring.stage_chunks) {
    wait_for_phase(ring.empty(position.stage), position.parity ^ 1);
    uint32_t panel = ring.panel(position.stage, row) + piece * kPieceBytes;
    uint32_t token = StagedChunk{.x = ring.x(position.stage)}.x_piece(row, piece);
#pragma unroll 1
    for (int chunks = min(ring.stage_chunks, left); chunks > 0; --chunks) {
#pragma unroll
      for (int offset = 0; offset < kCodeBytes; offset += kChunkInputBytes) {
        if (has_panel) copy_weights_async(panel + offset, weights + offset);
      }
      if (has_scales) copy_weights_async(panel + kCodeBytes, weights + kCodeBytes);
      const bool inside = x_offset < product.x_row_bytes;
#pragma unroll
      for (int slab = 0; slab < kPortableSlabs; ++slab) {
        if (slab * kTileTokenStep >= rows_left) break;
        copy_async_16(token + slab * kTileTokenStep * kChunkInputBytes,
                      x[slab] + (inside ? x_offset : 0), inside);
      }
      weights += chunk_bytes;
      panel += chunk_bytes;
      token += ring.x_chunk_bytes;
      x_offset += kInputBytes;
    }
    __syncwarp();
    arrive_after_async_copies(ring.full(position.stage));
    position.advance(ring.stages);
  }
}

template <class Products, int kTiles, class Sums>
NYBBLE_DEVICE void multiply_portable_tile(const typename Products::Decoder& decoder,
                                          const Ring& ring, int chunks, int warp, int lane,
                                          RingPosition& position, Sums& sums) {
  Products products{decoder};
#pragma unroll 1
  do {
    wait_for_phase(ring.full(position.stage), position.parity);
    uint32_t weights = ring.panel(position.stage, warp * kWarpPanels);
    uint32_t x = ring.x(position.stage);
    int left = min(ring.stage_chunks, chunks);
    chunks -= left;
#pragma unroll 1
    do {
      const StagedChunk chunk{{shared_pointer(weights), shared_pointer(weights + ring.panel_bytes)},
                              x};
      products.template multiply<kTiles>(chunk, lane, sums);
      weights += decoder.chunk_bytes();
      x += ring.x_chunk_bytes;
    } while (--left > 0);
    __syncwarp();
    if (lane == 0) arrive(ring.empty(position.stage));
    position.advance(ring.stages);
  } while (chunks > 0);
  products.template finish<kTiles>(sums);
}

template <class Products>
__global__ __launch_bounds__(kThreads,
                             1) void portable_kernel(const __grid_constant__ TiledArgs args,
                                                     const __grid_constant__
                                                     typename Products::Decoder decoder) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ uint64_t barriers[kTiledMaxStages][2];
  const Product& product = args.operands.product;
  const Ring ring(held(shared_address(shared)), held(shared_address(barriers)), product,
                  decoder.chunk_bytes());
  const int warp = held(warp_index()) - kGroupThreads / kWarpThreads;

  if (threadIdx.x < ring.stages) {
    init_barrier(ring.full(threadIdx.x), kGroupThreads);
    init_barrier(ring.empty(threadIdx.x), kConsumerWarps);
  }
  start_tiles(args.list);

  if (warp < 0) {
    RingPosition position;
    for_each_item(args, [&](const Work& work) {
      fetch_portable_tile<Products>(args, decoder, work, ring, position);
    });
    commit_async_copies();
    wait_for_async_copies<0>();
    wait_for_previous_kernel();
    return;
  }
  // There is a main loop for 8 tokens, and one for each multiple of 16.
  const auto multiply = [&](const Work& work, int lane, RingPosition& position, auto& sums) {
    const int slabs = held(work.tile.count) <= 8 ? 0 : work.last_slab() + 1;
    with_constant<0, kPortableSlabs + 1>(slabs, [&](auto whole_slabs) {
      multiply_portable_tile<Products, std::max(1, 2 * whole_slabs)>(
          decoder, ring, held(work.chunks(product)), warp, lane, position, sums);
    });
  };
  consume_items<true, typename Products::Sum>(args, warp, multiply);
}

template <class Products>
void launch_portable(const ProductArgs& args, const TileList& list,
                     const typename Products::Decoder& decoder, Stream stream) {
  launch(portable_kernel<Products>, {args.product.blocks, kThreads, args.product.shared_bytes},
         stream, {args, list}, decoder);
}

}  // namespace nybble::cuda
