// Many tokens: a persistent wgmma kernel over tiles of 256 weight rows by up to 128 tokens.
//
// One warpgroup fills a ring with chunks of 16 panels and the matching columns of the tile's
// tokens, which it gathers row by row. Two more decode the weights into registers, since only
// wgmma's first operand may come from there, and run the main loop that fits the tile's real number
// of tokens.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/matmul/tensor_cores.cuh"

namespace nybble::cuda {
namespace {

constexpr int kGroupThreads = 4 * kWarpThreads;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = kGroupThreads + kConsumerWarps * kWarpThreads;
constexpr int kWarpPanels = kTilePanels / kConsumerWarps;
static_assert(kWarpPanels == 2, "tile_arrivals counts on it");

constexpr int kSlabs = kTileMaxTokens / kTileTokenStep;

// Calls `run` with std::integral_constant<int, index>, for an index in [kFrom, kTo).
template <int kFrom, int kTo, class Run>
NYBBLE_DEVICE void with_constant(int index, const Run& run) {
  if constexpr (kTo - kFrom == 1) {
    run(std::integral_constant<int, kFrom>{});
  } else if (index < (kFrom + kTo) / 2) {
    with_constant<kFrom, (kFrom + kTo) / 2>(index, run);
  } else {
    with_constant<(kFrom + kTo) / 2, kTo>(index, run);
  }
}

struct TiledArgs {
  ProductArgs operands;
  TileList list;
};

struct Work {
  TokenTile tile;
  int tile_index = 0;
  int first_panel = 0;
  int split = 0;

  NYBBLE_DEVICE int last_slab() const { return held((tile.count - 1) / kTileTokenStep); }
  NYBBLE_DEVICE int first_chunk(const Product& product) const {
    return split * product.split_chunks;
  }
  NYBBLE_DEVICE int chunks(const Product& product) const {
    return min(product.split_chunks, product.weights.chunks - first_chunk(product));
  }
};

// Calls `run` for each of this block's items, looking one ahead to hide the latency of the list.
// That is read past L1, which may hold an earlier layer's if this kernel started early.
template <class Run>
NYBBLE_DEVICE void for_each_item(const TiledArgs& args, const Run& run) {
  const Product& product = args.operands.product;
  const TileList& list = args.list;
  const int tiles = list.tiles != nullptr ? __ldcg(&list.tiles[0].count)
                                          : ceil_div(list.tokens, product.block_tokens);
  const int row_blocks = ceil_div(product.weights.panels, kTilePanels);
  const int items = tiles * row_blocks * product.splits;
  const auto work_at = [&](int index) {
    const TileItem item = tile_item(min(index, items - 1), tiles, row_blocks * product.splits);
    if (list.tiles == nullptr) {
      return Work{token_tile(0, 0, list.tokens, product.block_tokens, item.tile), item.tile,
                  item.row_block % row_blocks * kTilePanels, item.row_block / row_blocks};
    }
    const int4 tile = __ldcg(reinterpret_cast<const int4*>(list.tiles + 1 + item.tile));
    return Work{{tile.x, tile.y, tile.z}, item.tile, item.row_block * kTilePanels};
  };
  Work next = work_at(blockIdx.x);
#pragma unroll 1
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Work work = next;
    next = work_at(index + gridDim.x);
    run(work);
  }
}

// A stage holds the activations of each of its chunks, then each panel's chunks.
struct Ring {
  uint32_t memory;
  uint32_t barriers;
  int stages;
  int stage_chunks;
  int stage_bytes;
  int x_chunk_bytes;
  int panel_bytes;

  NYBBLE_DEVICE uint32_t full(int stage) const { return barriers + 16 * stage; }
  NYBBLE_DEVICE uint32_t empty(int stage) const { return barriers + 16 * stage + 8; }
  NYBBLE_DEVICE uint32_t x(int stage) const { return memory + stage * stage_bytes; }
  NYBBLE_DEVICE uint32_t panel(int stage, int index) const {
    return memory + stage * stage_bytes + stage_chunks * x_chunk_bytes + index * panel_bytes;
  }
};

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
// 4-bit codes instead, and longer rounds wait less.
template <int kTokens, class Decoder>
NYBBLE_DEVICE void multiply_tile(const Decoder& decoder, const Ring& ring, int chunks, int warp,
                                 int lane, RingPosition& position, Sums<Decoder>& sums) {
  constexpr bool kLongRounds = kTokens <= 64 && Decoder::Codes::kBits == 4;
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

using Slab = float[2 * kWarpPanels][4];  // The tiles of both panels for 8 tokens, then for 8 more.
template <class Sum>
using Slabs = Sum[kSlabs][2 * kWarpPanels][4];
// A warp turns 16 tokens by 32 features here. The odd 16 bytes spread the rows over the banks.
constexpr int kTurnRowBytes = kWarpPanels * kPanelRows * 2 + 16;

struct alignas(16) WarpScratch {
  std::byte turn[kTileTokenStep][kTurnRowBytes];
  float gains[kTileMaxTokens];
};

// Finishes and stores a warp's sums, 16 tokens at a time.
template <class Sum>
NYBBLE_DEVICE void store_sums(const ProductArgs& args, const TokenTile& tile, int first_panel,
                              const RowTerms (&terms)[kWarpPanels], const Slabs<Sum>& slabs,
                              WarpScratch& scratch, int lane) {
  auto& turn = scratch.turn;
  const bool gated = args.product.gated;
  const bool wide = args.out_dtype == DType::bf16 && args.out_columns % 8 == 0;
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kTileTokenStep) {
    Slab values;
    with_constant<0, kSlabs>(first / kTileTokenStep, [&](auto slab) {
#pragma unroll
      for (int i = 0; i < 8 * kWarpPanels; ++i) values[i / 4][i % 4] = slabs[slab][i / 4][i % 4];
    });
#pragma unroll
    for (int i = 0; i < 2 * kWarpPanels; ++i) {
      const float* gains = &scratch.gains[first + i / kWarpPanels * 8 + lane % 4 * 2];
      terms[i % kWarpPanels].apply(values[i], *reinterpret_cast<const float2*>(gains));
    }
    activate_tiles(args.product, values);

    if (!wide) {
#pragma unroll
      for (int i = 0; i < 2 * kWarpPanels; ++i) {
        const int token = first + i / kWarpPanels * 8 + lane % 4 * 2;
        const int rows[2] = {token < tile.count ? tile.first + token : -1,
                             token + 1 < tile.count ? tile.first + token + 1 : -1};
        store_tile(args, first_panel + i % kWarpPanels, lane / 4, rows, values[i]);
      }
      continue;
    }
    // Each 8 x 8 block lands as runs of 16 bytes, one per token.
#pragma unroll
    for (int panel = 0; panel < kWarpPanels; ++panel) {
      uint32_t blocks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &values[i % 2 * kWarpPanels + panel][i / 2 * 2];
        blocks[i] = pack_bf16(pair[0], pair[1]);
      }
      const int run = gated ? lane / 16 * kWarpPanels + panel : 2 * panel + lane / 16;
      store_matrices_transposed(shared_address(&turn[lane % 16][run * 16]), blocks);
    }
    __syncwarp();
    constexpr int kRuns = 2 * kWarpPanels;
    const int feature = args.feature(first_panel, 0, 0) + lane % kRuns * 8;
    const bool needed = feature < args.out_columns && (!gated || lane % kRuns < kWarpPanels);
#pragma unroll
    for (int i = 0; i < kWarpPanels; ++i) {
      const int token = (i * kWarpThreads + lane) / kRuns;
      const uint4 run = *reinterpret_cast<const uint4*>(&turn[token][lane % kRuns * 16]);
      if (!needed || first + token >= tile.count) continue;
      const int64_t index = int64_t{tile.first + first + token} * args.out_columns + feature;
      *reinterpret_cast<uint4*>(static_cast<uint16_t*>(args.out) + index) = run;
    }
    __syncwarp();
  }
}

template <class Decoder>
NYBBLE_DEVICE void consume(const TiledArgs& args, const Decoder& decoder, const Ring& ring,
                           int warp) {
  __shared__ WarpScratch scratch[kConsumerWarps];
  static_assert(sizeof scratch + 512 <= kTiledStaticBytes);
  const ProductArgs& operands = args.operands;
  const PackedShape& shape = operands.product.weights;
  const int lane = threadIdx.x % kWarpThreads;

  RingPosition position;
  for_each_item(args, [&](const Work& work) {
    const int first_panel = work.first_panel + warp * kWarpPanels;
    RowTerms terms[kWarpPanels];
#pragma unroll
    for (int i = 0; i < kWarpPanels; ++i) {
      terms[i].load(operands, work.tile.matrix, min(first_panel + i, shape.panels - 1), lane / 4);
    }
    float gains[kTileMaxTokens / kWarpThreads];
#pragma unroll
    for (int i = 0; i < kTileMaxTokens / kWarpThreads; ++i) {
      const int token = i * kWarpThreads + lane;
      const bool scaled = operands.x_scales != nullptr && token < work.tile.count;
      gains[i] = scaled ? operands.x_scales[work.tile.first + token] : 1;
    }

    // Each main loop needs sums of its own, or the compiler serialises its products.
    Slabs<SumOf<Decoder::kMma>> slabs = {};
    with_constant<0, kSlabs>(work.last_slab(), [&](auto last_slab) {
      Sums<Decoder> sums = {};
      multiply_tile<(last_slab + 1) * kTileTokenStep>(
          decoder, ring, held(work.chunks(operands.product)), warp, lane, position, sums);
#pragma unroll
      for (int i = 0; i < 16 * (last_slab + 1); ++i) {
        slabs[i / 16][i / 4 % 4][i % 4] = sums[i / 4 % 2][i / 8 * 4 + i % 4];
      }
    });

#pragma unroll
    for (int i = 0; i < kTileMaxTokens / kWarpThreads; ++i) {
      scratch[warp].gains[i * kWarpThreads + lane] = gains[i];
    }
    __syncwarp();
    TokenTile outputs = work.tile;
    outputs.first += work.split * args.list.tokens;
    store_sums(operands, outputs, first_panel, terms, slabs, scratch[warp], lane);
    __syncwarp();
    if (args.list.counts_arrivals && lane == 0) {
      count_released(&args.list.tiles[1 + work.tile_index].arrivals);
    }
  });
}

template <class Decoder>
__global__ __launch_bounds__(kThreads, 1) void tiled_kernel(const __grid_constant__ TiledArgs args,
                                                            const Decoder decoder) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ uint64_t barriers[kTiledMaxStages][2];
  const Product& product = args.operands.product;
  const Ring ring{.memory = held(round_up(shared_address(shared), uint32_t{kSwizzleBytes})),
                  .barriers = held(shared_address(barriers)),
                  .stages = product.stages,
                  .stage_chunks = product.stage_chunks,
                  .stage_bytes = tiled_stage_bytes(decoder.chunk_bytes(), product.block_tokens,
                                                   product.stage_chunks),
                  .x_chunk_bytes = product.block_tokens * kChunkInputBytes,
                  .panel_bytes = product.stage_chunks * decoder.chunk_bytes()};
  const int warp = held(threadIdx.x / kWarpThreads);

  if (threadIdx.x < ring.stages) {
    // Each producer thread arrives with its activations, and each of their warps with its weights.
    init_barrier(ring.full(threadIdx.x), kGroupThreads + 4);
    init_barrier(ring.empty(threadIdx.x), kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();
  // An overlapped second product reads the list of tiles at once, so the first lets it start only
  // once that exists. All blocks of the first are running by then, so no wait is on one that is
  // not.
  if (args.list.awaited_arrivals == 0) wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp < 4) {
    release_registers<72>();
    produce(args, ring, warp);
    wait_for_previous_kernel();
  } else {
    claim_registers<216>();
    consume(args, decoder, ring, warp - 4);
  }
}

}  // namespace

void multiply_tiles(const ProductArgs& args, const TileList& list, Stream stream) {
  const Product& product = args.product;
  with_decoder(product.weights.encoding, product.weights.mma, [&]<class Decoder>(Decoder decoder) {
    launch(tiled_kernel<Decoder>, {product.blocks, kThreads, product.shared_bytes}, stream,
           {args, list}, decoder);
  });
}

}  // namespace nybble::cuda
