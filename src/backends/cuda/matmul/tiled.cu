// Many tokens: a persistent wgmma kernel over tiles of 256 weight rows by up to 128 tokens.
//
// One warpgroup fills a ring with chunks of 16 panels and the matching columns of the tile's
// tokens, which it gathers row by row. Two more decode the weights into registers, since only
// wgmma's first operand may come from there, and run the main loop that fits the tile's real number
// of tokens.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"
#include "backends/cuda/matmul/kernels.cuh"

namespace nybble::cuda {
namespace {

constexpr int kGroupThreads = 4 * kWarpThreads;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = kGroupThreads + kConsumerWarps * kWarpThreads;
constexpr int kWarpPanels = kTilePanels / kConsumerWarps;
constexpr int kRowBytes = kChunkColumns * 2;

struct TiledArgs {
  ProductArgs operands;
  const TokenTile* tiles = nullptr;  // Null for a linear layer.
  const int* x_rows = nullptr;
  int tokens = 0;  // Of a linear layer.
};

struct Work {
  TokenTile tile;
  int first_panel = 0;
};

// Calls `run` for each of this block's items, looking one ahead to hide the latency of the list.
template <class Run>
NYBBLE_DEVICE void for_each_item(const TiledArgs& args, const Run& run) {
  const Product& product = args.operands.product;
  const int tiles =
      args.tiles != nullptr ? args.tiles[0].count : ceil_div(args.tokens, product.block_tokens);
  const int row_blocks = ceil_div(product.weights.panels, kTilePanels);
  const int items = tiles * row_blocks;
  const auto work_at = [&](int index) {
    const TileItem item = tile_item(min(index, items - 1), tiles, row_blocks);
    return Work{args.tiles != nullptr
                    ? args.tiles[1 + item.tile]
                    : token_tile(0, 0, args.tokens, product.block_tokens, item.tile),
                item.row_block * kTilePanels};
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

NYBBLE_DEVICE void produce(const TiledArgs& args, const Ring& ring, int warp) {
  constexpr int kPassRows = kGroupThreads / 8;
  constexpr int kPasses = kTileMaxTokens / kPassRows;
  constexpr int kPanels = kTilePanels / 4;  // Per warp.
  const ProductArgs& operands = args.operands;
  const PackedShape& shape = operands.product.weights;
  const int piece = threadIdx.x % 8;
  const int row = threadIdx.x / 8;
  const uint32_t swizzled = row * kRowBytes + (piece ^ row % 8) * 16;
  const uint32_t x_row_bytes = operands.x_columns() * 2;

  RingPosition position;
  for_each_item(args, [&](const Work& work) {
    const TokenTile& tile = work.tile;
    uint32_t x_rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = tile.first + min(row + pass * kPassRows, tile.count - 1);
      x_rows[pass] = args.x_rows != nullptr ? args.x_rows[index] : index;
    }
    const int first_panel = work.first_panel + warp * kPanels;
    const int panels = min(max(shape.panels - first_panel, 0), kPanels);
    const std::byte* weights = operands.panel(tile.matrix, first_panel);
    // A tile that is not full is most likely its expert's only one.
    const uint64_t policy =
        cache_policy(args.tiles != nullptr && tile.count * 2 <= operands.product.block_tokens);

#pragma unroll 1
    for (int chunk = 0; chunk < shape.chunks; chunk += ring.stage_chunks) {
      const int chunks = min(ring.stage_chunks, shape.chunks - chunk);
      const int stage = position.stage;
      wait_for_phase(ring.empty(stage), position.parity ^ 1);
      if (elect_one()) {
        const int bytes = chunks * shape.chunk_bytes;
        arrive_expecting(ring.full(stage), panels * bytes);
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          if (i >= panels) break;
          copy_bulk(ring.panel(stage, warp * kPanels + i),
                    weights + i * shape.panel_bytes + chunk * shape.chunk_bytes, bytes,
                    ring.full(stage), policy);
        }
      }
#pragma unroll 1
      for (int i = 0; i < chunks; ++i) {
        const int column = (chunk + i) * kChunkColumns + piece * 8;
        const bool inside = column < operands.x_columns();
        const auto* from = reinterpret_cast<const std::byte*>(operands.x + (inside ? column : 0));
        const uint32_t to = ring.x(stage) + i * ring.x_chunk_bytes + swizzled;
        // Rows past the tile's end keep what they held: no other token's sums depend on them.
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (row + pass * kPassRows >= tile.count) continue;
          copy_async_16(to + pass * kPassRows * kRowBytes,
                        from + uint64_t{x_rows[pass]} * x_row_bytes, inside);
        }
      }
      arrive_after_async_copies(ring.full(stage));
      position.advance(ring.stages);
    }
  });
  commit_async_copies();
  wait_for_async_copies<0>();
}

using Sums = float[kWarpPanels][kTileMaxTokens / 2];

// The warpgroups take turns on the tensor cores while the others decode. No product is left running
// at the end of a round: the compiler would not keep the next round's loads out of its registers.
template <int kTokens, class Decoder>
NYBBLE_DEVICE void multiply_tile(const Decoder& decoder, const Ring& ring, int chunks, int warp,
                                 int lane, RingPosition& position, Sums& sums) {
#pragma unroll 1
  do {
    wait_for_phase(ring.full(position.stage), position.parity);
    fence_async_proxy();
    uint32_t weights = ring.panel(position.stage, warp * kWarpPanels);
    uint64_t x = swizzled_tile(ring.x(position.stage));
    int left = min(ring.stage_chunks, chunks);
    chunks -= left;
#pragma unroll 1
    do {
      typename Decoder::Loaded loaded[kWarpPanels];
#pragma unroll
      for (int i = 0; i < kWarpPanels; ++i) {
        loaded[i] = decoder.load(shared_pointer(weights + i * ring.panel_bytes), lane);
      }
#pragma unroll
      for (int i = 0; i < kWarpPanels; ++i) {
        Fragment a[kChunkSteps];
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) decoder.decode(loaded[i], step, a[step]);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kChunkSteps; ++step) {
          wgmma_bf16<kTokens>(sums[i], a[step], advance_tile(x, 32 * step));
        }
        wgmma_commit();
      }
      weights += decoder.chunk_bytes();
      x = advance_tile(x, ring.x_chunk_bytes);
      wgmma_wait<0>();
    } while (--left > 0);
    if (lane == 0) arrive(ring.empty(position.stage));
    position.advance(ring.stages);
  } while (chunks > 0);
}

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

constexpr int kSlabs = kTileMaxTokens / kTileTokenStep;
using Slab = float[2 * kWarpPanels][4];  // The tiles of both panels for 8 tokens, then for 8 more.
using Slabs = Slab[kSlabs];
// A warp turns 16 tokens by 32 features here. The odd 16 bytes spread the rows over the banks.
constexpr int kTurnRowBytes = kWarpPanels * kPanelRows * 2 + 16;
using TurnBuffer = std::byte[kTileTokenStep][kTurnRowBytes];

// Finishes and stores a warp's sums, 16 tokens at a time.
NYBBLE_DEVICE void store_sums(const ProductArgs& args, const TokenTile& tile, int first_panel,
                              const Slabs& slabs, TurnBuffer& turn, int lane) {
  const bool gated = args.product.gated;
  const bool wide = args.out_dtype == DType::bf16 && args.out_columns % 8 == 0;
#pragma unroll 1
  for (int first = 0; first < tile.count; first += kTileTokenStep) {
    Slab values;
    with_constant<0, kSlabs>(first / kTileTokenStep, [&](auto slab) {
#pragma unroll
      for (int i = 0; i < 8 * kWarpPanels; ++i) values[i / 4][i % 4] = slabs[slab][i / 4][i % 4];
    });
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
  __shared__ __align__(16) TurnBuffer turn[kConsumerWarps];
  static_assert(sizeof turn + 1024 <= kTiledStaticBytes);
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
    const int last_slab = held((work.tile.count - 1) / kTileTokenStep);
    // Each main loop needs sums of its own, or the compiler serialises its products.
    Slabs slabs = {};
    with_constant<0, kSlabs>(last_slab, [&](auto slab) {
      Sums sums = {};
      multiply_tile<(slab + 1) * kTileTokenStep>(decoder, ring, shape.chunks, warp, lane, position,
                                                 sums);
#pragma unroll
      for (int i = 0; i < 2 * kWarpPanels * (slab + 1); ++i) {
        terms[i % kWarpPanels].apply(&sums[i % kWarpPanels][i / kWarpPanels * 4],
                                     slabs[i / (2 * kWarpPanels)][i % (2 * kWarpPanels)]);
      }
    });
    store_sums(operands, work.tile, first_panel, slabs, turn[warp], lane);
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
                  .x_chunk_bytes = product.block_tokens * kRowBytes,
                  .panel_bytes = product.stage_chunks * decoder.chunk_bytes()};
  const int warp = held(threadIdx.x / kWarpThreads);

  let_next_kernel_start();
  if (threadIdx.x < ring.stages) {
    // Each producer thread arrives with its activations, and each of their warps with its weights.
    init_barrier(ring.full(threadIdx.x), kGroupThreads + 4);
    init_barrier(ring.empty(threadIdx.x), kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_previous_kernel();

  if (warp < 4) {
    release_registers<kWarpPanels == 1 ? 32 : 56>();
    produce(args, ring, warp);
  } else {
    claim_registers<kWarpPanels == 1 ? 112 : 224>();
    consume(args, decoder, ring, warp - 4);
  }
}

void launch_tiled(const TiledArgs& args, Stream stream) {
  const Product& product = args.operands.product;
  with_decoder(product.weights.encoding, [&]<class Decoder>(Decoder decoder) {
    launch(tiled_kernel<Decoder>, {product.blocks, kThreads, product.shared_bytes}, stream, args,
           decoder);
  });
}

}  // namespace

void tiled_linear(const ProductArgs& args, int tokens, Stream stream) {
  launch_tiled({.operands = args, .tokens = tokens}, stream);
}

void tiled_experts(const ProductArgs& args, const TokenTile* tiles, const int* x_rows,
                   Stream stream) {
  launch_tiled({args, tiles, x_rows}, stream);
}

}  // namespace nybble::cuda
