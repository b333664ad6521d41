#pragma once

// What the many-token kernels share: the walk over their tiles, the ring between the four warps
// that fetch and the eight that multiply, and the epilogue.

#include "backends/cuda/matmul/hopper.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/ops/rounding.cuh"

namespace nybble::cuda {

constexpr int kGroupThreads = 4 * kWarpThreads;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = kGroupThreads + kConsumerWarps * kWarpThreads;
constexpr int kWarpPanels = kTilePanels / kConsumerWarps;
static_assert(kWarpPanels == 2, "tile_arrivals counts on it");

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

NYBBLE_DEVICE Work linear_work(const TiledArgs& args, int tiles, int index) {
  const Product& product = args.operands.product;
  const int row_blocks = ceil_div(product.weights.panels, kTilePanels);
  const TileItem item = tile_item(index, tiles, row_blocks * product.splits);
  return {token_tile(0, 0, args.list.tokens, product.block_tokens, item.tile), item.tile,
          item.row_block % row_blocks * kTilePanels, item.row_block / row_blocks};
}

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
  if (items == 0) return;  // All the chosen experts are on other ranks.
  const auto work_at = [&](int index) {
    if (list.tiles == nullptr) return linear_work(args, tiles, min(index, items - 1));
    const TileItem item = tile_item(min(index, items - 1), tiles, row_blocks);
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

  NYBBLE_DEVICE Ring(uint32_t memory, uint32_t barriers, const Product& product, int chunk_bytes)
      : memory(memory),
        barriers(barriers),
        stages(product.stages),
        stage_chunks(product.stage_chunks),
        stage_bytes(tiled_stage_bytes(chunk_bytes, product.block_tokens, stage_chunks)),
        x_chunk_bytes(product.block_tokens * kChunkInputBytes),
        panel_bytes(stage_chunks * chunk_bytes) {}

  NYBBLE_DEVICE uint32_t full(int stage) const { return barriers + 16 * stage; }
  NYBBLE_DEVICE uint32_t empty(int stage) const { return barriers + 16 * stage + 8; }
  NYBBLE_DEVICE uint32_t x(int stage) const { return memory + stage * stage_bytes; }
  NYBBLE_DEVICE uint32_t panel(int stage, int index) const {
    return memory + stage * stage_bytes + stage_chunks * x_chunk_bytes + index * panel_bytes;
  }
};

// Has the L2 cache fetch the start of the first items' weights, in the order of their use. For
// experts it guesses that each has one tile. The producers call this before they wait.
NYBBLE_DEVICE void prefetch_first_item(const TiledArgs& args) {
  constexpr int kPieces = kGroupThreads / kTilePanels;
  const Product& product = args.operands.product;
  if (product.prefetch_bytes == 0) return;
  const int row_blocks = ceil_div(product.weights.panels, kTilePanels);
  Work work;
  if (args.list.tiles == nullptr) {
    work = linear_work(args, ceil_div(args.list.tokens, product.block_tokens), blockIdx.x);
  } else {
    if (blockIdx.x >= product.matrices * row_blocks) return;
    const TileItem item = tile_item(blockIdx.x, product.matrices, row_blocks);
    work = {.tile = {.matrix = item.tile}, .first_panel = item.row_block * kTilePanels};
  }
  const int panel = work.first_panel + threadIdx.x % kTilePanels;
  const int piece_bytes = round_up(ceil_div(product.prefetch_bytes, kPieces), 128);
  const int first = work.first_chunk(product) * product.weights.chunk_bytes +
                    threadIdx.x / kTilePanels * piece_bytes;
  const int bytes = min(piece_bytes, product.weights.panel_bytes - first);
  if (work.tile_index == 0 && panel < product.weights.panels && bytes > 0) {
    prefetch_bulk_to_l2(args.operands.panel(work.tile.matrix, panel) + first, bytes);
  }
}

// Called by the whole block, once it has set up its barriers.
NYBBLE_DEVICE void start_tiles(const TileList& list) {
  __syncthreads();
  // An overlapped second product reads the list of tiles at once, so the first lets it start only
  // once that exists. All blocks of the first are running by then, so no wait is on one that is
  // not.
  if (list.awaited_arrivals == 0) wait_for_previous_kernel();
  let_next_kernel_start();
}

using Slab = float[2 * kWarpPanels][4];  // The tiles of both panels for 8 tokens, then for 8 more.
template <class Sum, int kSlabs>
using Slabs = Sum[kSlabs][2 * kWarpPanels][4];
// A warp turns 16 tokens by 32 features here. The odd 16 bytes spread the rows over the banks.
constexpr int kTurnRowBytes = kWarpPanels * kPanelRows * 2 + 16;

template <int kSlabs>
struct alignas(16) WarpScratch {
  std::byte turn[kTileTokenStep][kTurnRowBytes];
  float gains[kSlabs * kTileTokenStep];
};

// Finishes and stores a warp's sums, 16 tokens at a time.
template <bool kPortable, class Sum, int kSlabs>
NYBBLE_DEVICE void store_sums(const ProductArgs& args, const TokenTile& tile, int first_panel,
                              const RowTerms (&terms)[kWarpPanels], const Slabs<Sum, kSlabs>& slabs,
                              WarpScratch<kSlabs>& scratch, int lane) {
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
      store_matrices_transposed<kPortable>(shared_address(&turn[lane % 16][run * 16]), blocks);
    }
    __syncwarp();
    constexpr int kRuns = 2 * kWarpPanels;
    const int feature = args.feature(first_panel, 0, 0) + lane % kRuns * 8;
    const bool needed = feature < args.out_columns && (!gated || lane % kRuns < kWarpPanels);
#pragma unroll
    for (int i = 0; i < kWarpPanels; ++i) {
      const int token = (i * kWarpThreads + lane) / kRuns;
      const uint4 run = *reinterpret_cast<const uint4*>(&turn[token][lane % kRuns * 16]);
      uint32_t pairs[] = {run.x, run.y, run.z, run.w};
      const OutputRounding& rounding = args.product.rounding;
      constexpr bool kRounds = kSlabs * kTileTokenStep == kTileMaxTokens;
      // All lanes round. After a shuffle among some of them, the compiler would keep the main
      // loop's descriptors out of the uniform registers, which costs it a sixth of its speed.
      if (kRounds && !rounding.codes) {
        round_pairs<Format::nvfp4, Format::fp8>(rounding, pairs, 1, true);
      }
      if (!needed || first + token >= tile.count) continue;
      const int64_t index = int64_t{tile.first + first + token} * args.out_columns + feature;
      if (kRounds && rounding.codes) {
        write_rounded<Format::fp8>(rounding, pairs, args.out, index);
      } else {
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(args.out) + index) = {pairs[0], pairs[1],
                                                                               pairs[2], pairs[3]};
      }
    }
    __syncwarp();
  }
}

// Leaves a split's scaled sums as the lanes hold them, for finish_splits.
template <class Sum, int kSlabs>
NYBBLE_DEVICE void store_split_sums(const TiledArgs& args, const Work& work, int first_panel,
                                    const RowTerms (&terms)[kWarpPanels],
                                    const Slabs<Sum, kSlabs>& slabs, const float* gains, int lane) {
  const Product& product = args.operands.product;
  const int64_t octet_stride = split_sums_index(product, 1, 0, 0);
#pragma unroll
  for (int panel = 0; panel < kWarpPanels; ++panel) {
    if (first_panel + panel >= product.weights.panels) break;
    const RowTerms factors{{terms[panel].factor[0], terms[panel].factor[1]}};
    float4* to = args.list.split_sums + lane +
                 split_sums_index(product, work.tile.first / 8, first_panel + panel, work.split);
#pragma unroll
    for (int octet = 0; octet < 2 * kSlabs; ++octet, to += octet_stride) {
      if (octet * 8 >= work.tile.count) break;
      const auto& sums = slabs[octet / 2][octet % 2 * kWarpPanels + panel];
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = sums[i];
      factors.apply(values, reinterpret_cast<const float2*>(gains)[octet * 4 + lane % 4]);
      *to = {values[0], values[1], values[2], values[3]};
    }
  }
}

// A consumer warp's life. `multiply(work, lane, position, slabs)` is the main loop of one item.
template <bool kPortable, class Sum, int kMaxTokens = kPortableMaxTokens, class Multiply>
NYBBLE_DEVICE void consume_items(const TiledArgs& args, int warp, const Multiply& multiply) {
  constexpr bool kLight = kMaxTokens == kLightMaxTokens;
  constexpr int kSlabs = kMaxTokens / kTileTokenStep;
  constexpr int kLaneGains = ceil_div(kMaxTokens, kWarpThreads);
  __shared__ WarpScratch<kSlabs> scratch[kConsumerWarps];
  static_assert(sizeof scratch + 256 <= (kPortable ? kPortableStaticBytes
                                         : kLight  ? kLightStaticBytes
                                                   : kTiledStaticBytes));
  const ProductArgs& operands = args.operands;
  const PackedShape& shape = operands.product.weights;

  RingPosition position;
  for_each_item(args, [&](const Work& work) {
    int lane = threadIdx.x % kWarpThreads;
    const int first_panel = work.first_panel + warp * kWarpPanels;
    RowTerms terms[kWarpPanels];
    float gains[kLaneGains];
    const auto load_terms = [&] {
#pragma unroll
      for (int i = 0; i < kWarpPanels; ++i) {
        terms[i].load(operands, work.tile.matrix, min(first_panel + i, shape.panels - 1), lane / 4);
      }
#pragma unroll
      for (int i = 0; i < kLaneGains; ++i) {
        const int token = i * kWarpThreads + lane;
        const bool scaled = operands.x_scales != nullptr && token < work.tile.count;
        gains[i] = scaled ? operands.x_scales[work.tile.first + token] : operands.product.x_step;
      }
    };

    // The portable kernel has no registers to hold these through its main loop, nor
    // anything else that the compiler would work out from the lane beforehand.
    if (!kPortable) load_terms();
    Slabs<Sum, kSlabs> slabs = {};
    multiply(work, lane, position, slabs);
    if (kPortable) {
      asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
      __builtin_assume(lane >= 0 && lane < kWarpThreads);
      load_terms();
    }

#pragma unroll
    for (int i = 0; i < kLaneGains; ++i) {
      const int token = i * kWarpThreads + lane;
      if (token < kMaxTokens) scratch[warp].gains[token] = gains[i];
    }
    __syncwarp();
    if (!kLight && args.list.split_sums != nullptr) {
      store_split_sums(args, work, first_panel, terms, slabs, scratch[warp].gains, lane);
    } else {
      store_sums<kPortable>(operands, work.tile, first_panel, terms, slabs, scratch[warp], lane);
    }
    __syncwarp();
    if (args.list.counts_arrivals && lane == 0) {
      count_released(&args.list.tiles[1 + work.tile_index].arrivals);
    }
  });
}

}  // namespace nybble::cuda
