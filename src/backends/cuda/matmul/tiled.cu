// Many tokens: a persistent wgmma kernel over tiles of 256 weight rows by up to 128 tokens.
//
// One warpgroup fills a ring with chunks of 16 panels and the matching columns of the tile's
// tokens, which it gathers row by row. Two more decode the weights into registers, since only
// wgmma's first operand may come from there, and run the main loop that fits the tile's real number
// of tokens.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/tensor_cores.cuh"
#include "backends/cuda/matmul/tiles.cuh"

namespace nybble::cuda {
namespace {

// Each thread copies one piece of one token's row in each slab of 16, and each warp four panels.
// The producers take their issue slots from the decoders, so this loop too is fitted to the tile.
template <int kTileSlabs>
NYBBLE_DEVICE void fetch_tile(const TiledArgs& args, const Work& work, const Ring& ring, int warp,
                              RingPosition& position) {
  constexpr int kPanels = kTilePanels / 4;
  const ProductArgs& operands = args.operands;
  const Product& product = operands.product;
  const TokenTile& tile = work.tile;
  const int piece = threadIdx.x % 8;
  const int row = threadIdx.x / 8;
  const int first_chunk = work.first_chunk(product);
  const int first_byte = first_chunk * kChunkInputBytes + piece * kPieceBytes;

  const std::byte* x[kTileSlabs];
#pragma unroll
  for (int slab = 0; slab < kTileSlabs; ++slab) {
    const int index = tile.first + min(row + slab * kTileTokenStep, tile.count - 1);
    const int x_row = args.list.x_rows != nullptr ? args.list.x_rows[index] : index;
    x[slab] = operands.x + int64_t{x_row} * product.x_row_bytes + first_byte;
  }
  // Rows past the tile's end keep what they held: no other token's sums depend on them.
  const bool has_last_row = row + (kTileSlabs - 1) * kTileTokenStep < tile.count;
  int x_bytes_left = product.x_row_bytes - first_byte;

  const int first_panel = held(work.first_panel) + warp * kPanels;
  const int panels = min(max(product.weights.panels - first_panel, 0), kPanels);
  const std::byte* weights = operands.panel(held(tile.matrix), first_panel) +
                             held(first_chunk) * product.weights.chunk_bytes;
  // A tile that is far from full is most likely its expert's only one.
  const uint64_t policy =
      cache_policy(args.list.tiles != nullptr && kTileSlabs * kTileTokenStep < kTileMaxTokens / 2);
  if (args.list.awaited_arrivals > 0) {
    wait_for_count(&args.list.tiles[1 + work.tile_index].arrivals, args.list.awaited_arrivals);
  }

#pragma unroll 1
  for (int left = held(work.chunks(product)); left > 0; left -= ring.stage_chunks) {
    const int chunks = min(ring.stage_chunks, left);
    const int bytes = chunks * product.weights.chunk_bytes;
    const uint32_t full = ring.full(position.stage);
    wait_for_phase(ring.empty(position.stage), position.parity ^ 1);
    if (elect_one()) {
      arrive_expecting(full, panels * bytes);
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        if (i >= panels) break;
        copy_bulk(ring.panel(position.stage, warp * kPanels + i),
                  weights + i * product.weights.panel_bytes, bytes, full, policy);
      }
    }
    weights += bytes;

    uint32_t to = ring.x(position.stage) + row * kChunkInputBytes + (piece ^ row % 8) * kPieceBytes;
#pragma unroll 1
    for (int i = 0; i < chunks; ++i, to += ring.x_chunk_bytes, x_bytes_left -= kChunkInputBytes) {
#pragma unroll
      for (int slab = 0; slab < kTileSlabs; ++slab) {
        if (slab + 1 < kTileSlabs || has_last_row) {
          copy_async_16(to + slab * kTileTokenStep * kChunkInputBytes, x[slab], x_bytes_left > 0);
        }
        x[slab] += kChunkInputBytes;
      }
    }
    arrive_after_async_copies(full);
    position.advance(ring.stages);
  }
}

template <int kSlabs>
NYBBLE_DEVICE void produce(const TiledArgs& args, const Ring& ring, int warp) {
  RingPosition position;
  for_each_item(args, [&](const Work& work) {
    with_constant<0, kSlabs>(work.last_slab(), [&](auto last_slab) {
      fetch_tile<last_slab + 1>(args, work, ring, warp, position);
    });
  });
  commit_async_copies();
  wait_for_async_copies<0>();
}

template <class Decoder>
using Sums = SumOf<Decoder::kMma>[kWarpPanels][kTileMaxTokens / 2];

// Multiplies kChunks chunks of the warp's two panels. The products run while the next are decoded,
// but none is left running: the compiler would not keep the next round's loads out of its
// registers.
template <int kTokens, int kChunks, class Decoder>
NYBBLE_DEVICE void multiply_round(const Decoder& decoder, const Ring& ring, int lane,
                                  uint32_t& weights, uint64_t& x, Sums<Decoder>& sums,
                                  SumUnits<Decoder> (&units)[kWarpPanels]) {
  static_assert(kChunks == 1 || !Decoder::kScalesSums);
  typename Decoder::Loaded loaded[kChunks][kWarpPanels];
#pragma unroll
  for (int i = 0; i < kChunks * kWarpPanels; ++i) {
    const uint32_t chunk = weights + i / 2 * decoder.chunk_bytes() + i % 2 * ring.panel_bytes;
    loaded[i / 2][i % 2] = decoder.load(shared_pointer(chunk), lane);
    units[i % 2].enter(loaded[i / 2][i % 2], sums[i % 2], kTokens / 2);
  }
#pragma unroll
  for (const auto& chunk : loaded) {
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; ++panel) {
      Fragment a[kChunkSteps];
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) decoder.decode(chunk[panel], step, a[step]);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kChunkSteps; ++step) {
        wgmma<Decoder::kMma, kTokens>(sums[panel], a[step], advance_tile(x, 32 * step));
      }
      wgmma_commit();
    }
    weights += decoder.chunk_bytes();
    x = advance_tile(x, ring.x_chunk_bytes);
  }
  wgmma_wait<0>();
}

// The two warpgroups take turns on the tensor cores. With few tokens the time goes into decoding
// 4-bit codes instead, and longer rounds wait less where there are registers for them.
template <int kTokens, bool kLight, class Decoder>
NYBBLE_DEVICE void multiply_tile(const Decoder& decoder, const Ring& ring, int chunks, int warp,
                                 int lane, RingPosition& position, Sums<Decoder>& sums) {
  constexpr bool kLongRounds = !kLight && kTokens <= 64 && Decoder::Codes::kBits == 4;
  SumUnits<Decoder> units[kWarpPanels];
#pragma unroll 1
  do {
    wait_for_phase(ring.full(position.stage), position.parity);
    fence_async_proxy();
    uint32_t weights = ring.panel(position.stage, warp * kWarpPanels);
    uint64_t x = swizzled_tile(ring.x(position.stage));
    int left = min(ring.stage_chunks, chunks);
    chunks -= left;
    if constexpr (kLongRounds) {
#pragma unroll 1
      for (; left >= 2; left -= 2)
        multiply_round<kTokens, 2>(decoder, ring, lane, weights, x, sums, units);
    }
#pragma unroll 1
    for (; left > 0; --left) {
      multiply_round<kTokens, 1>(decoder, ring, lane, weights, x, sums, units);
    }
    if (lane == 0) arrive(ring.empty(position.stage));
    position.advance(ring.stages);
  } while (chunks > 0);
#pragma unroll
  for (int panel = 0; panel < kWarpPanels; ++panel) units[panel].leave(sums[panel], kTokens / 2);
}

template <int kSlabs, class Decoder>
NYBBLE_DEVICE void consume(const TiledArgs& args, const Decoder& decoder, const Ring& ring,
                           int warp) {
  const auto multiply = [&](const Work& work, int lane, RingPosition& position, auto& slabs) {
    // Each main loop needs sums of its own, or the compiler serialises its products.
    with_constant<0, kSlabs>(work.last_slab(), [&](auto last_slab) {
      Sums<Decoder> sums = {};
      multiply_tile<(last_slab + 1) * kTileTokenStep, kSlabs * kTileTokenStep == kLightMaxTokens>(
          decoder, ring, held(work.chunks(args.operands.product)), warp, lane, position, sums);
#pragma unroll
      for (int i = 0; i < 16 * (last_slab + 1); ++i) {
        slabs[i / 16][i / 4 % 4][i % 4] = sums[i / 4 % 2][i / 8 * 4 + i % 4];
      }
    });
  };
  consume_items<false, SumOf<Decoder::kMma>, kSlabs * kTileTokenStep>(args, warp, multiply);
}

template <class Decoder, bool kLight>
__global__ __launch_bounds__(kThreads, kLight ? 2 : 1) void tiled_kernel(
    const __grid_constant__ TiledArgs args, const Decoder decoder) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kSlabs = (kLight ? kLightMaxTokens : kTileMaxTokens) / kTileTokenStep;
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ uint64_t barriers[kTiledMaxStages][2];
  const Product& product = args.operands.product;
  const Ring ring(held(round_up(shared_address(shared), uint32_t{kSwizzleBytes})),
                  held(shared_address(barriers)), product, decoder.chunk_bytes());
  const int warp = held(threadIdx.x / kWarpThreads);

  if (threadIdx.x < ring.stages) {
    // Each producer thread arrives with its activations, and each of their warps with its weights.
    init_barrier(ring.full(threadIdx.x), kGroupThreads + 4);
    init_barrier(ring.empty(threadIdx.x), kConsumerWarps);
    fence_async_proxy();
  }
  if (warp < 4) prefetch_first_item(args);
  start_tiles(args.list);

  if (warp < 4) {
    release_registers<kLight ? 48 : 72>();
    produce<kSlabs>(args, ring, warp);
    wait_for_previous_kernel();
  } else {
    claim_registers<kLight ? 96 : 216>();
    consume<kSlabs>(args, decoder, ring, warp - 4);
  }
#endif
}

}  // namespace

void multiply_tiles(const ProductArgs& args, const TileList& list, Stream stream) {
  const Product& product = args.product;
  if (product.portable) return multiply_portable_tiles(args, list, stream);
  with_decoder(product.weights.encoding, product.weights.mma, [&]<class Decoder>(Decoder decoder) {
    launch(product.light ? tiled_kernel<Decoder, Decoder::kFourBits> : tiled_kernel<Decoder, false>,
           {product.blocks, kThreads, product.shared_bytes}, stream, {args, list}, decoder);
  });
}

}  // namespace nybble::cuda
