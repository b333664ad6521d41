// Tiles of queries on mma.sync. A block takes one tile through all of its keys.

#include <cfloat>

#include "backends/cuda/attention/query_tile.cuh"
#include "backends/cuda/launch.cuh"

namespace nybble::cuda::attention {
namespace {

struct TileKeys {
  const TiledAttention& args;
  const QueryTile& tile;

  NYBBLE_DEVICE int look_up(int page) const { return args.page_number(tile, page); }

  template <int kColumns>
  NYBBLE_DEVICE void fill(Tile<kColumns> stage, int page, int number, bool values) const {
    const KeyArray& array = values ? args.values : args.keys;
    stage.fill_page_async(args.op, array.page(number, tile.kv_head), array.token_bytes,
                          within_page(tile.seen_by_any, page));
  }
};

// Leaves the scores in bits. A mask of the lowest finite float would overflow in that unit.
template <class Softmax>
NYBBLE_DEVICE void add_mask(const TiledAttention& args, const QueryTile& tile, int first_query,
                            int page, typename Softmax::Scores& scores) {
  const Mask& mask = args.mask;
  const int entry = tile.index / args.entry_sequences;
  const int first_in_entry = tile.sequence.rows.begin - entry * args.entry_rows;
#pragma unroll
  for (int lane_row = 0; lane_row < Softmax::kLaneRows; ++lane_row) {
    const int query = min(first_query + Softmax::row_of(lane_row), tile.queries.size() - 1);
    const float* row = mask.first + entry * mask.batch_stride +
                       args.head(tile, query) * mask.head_stride +
                       (first_in_entry + args.token(tile, query)) * mask.row_stride +
                       first_in_entry + page * kPage;
#pragma unroll
    for (int i = 0; i < Softmax::kLaneKeys; ++i) {
      const int key = Softmax::key_of(i);
      const float added = page * kPage + key < tile.sequence.keys ? row[key] : 0;
      float& score = Softmax::score(scores, lane_row, i);
      score = fmaf(score, bits_per_score(args.op),
                   added < kNoScore / 2 && added >= -FLT_MAX ? kNoScore : added * kBitsPerNat);
    }
  }
}

// Passes a warp's results through its own rows of shared memory, so that they leave in whole
// sectors.
template <class Softmax, int kColumns>
NYBBLE_DEVICE void write_result(const TiledAttention& args, const QueryTile& tile, int first_query,
                                const Softmax& softmax, Tile<kColumns> scratch) {
#pragma unroll
  for (int lane_row = 0; lane_row < softmax.kLaneRows; ++lane_row) {
    const float scale = final_scale(args.op, softmax.total(lane_row));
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
    const int query = first_query + softmax.row_of(lane_row);
    if (query >= tile.queries.size()) return;
    const Bf16* own = scratch.row(softmax.row_of(lane_row));
    const int64_t offset = args.offset(tile, query, args.op.heads * args.op.head_size);
#pragma unroll 1
    for (int column = lane_index() % softmax.kRowLanes * kChunk; column < args.op.head_size;
         column += softmax.kRowLanes * kChunk) {
      write_chunk(args, offset + column, *reinterpret_cast<const uint4*>(own + column));
    }
  }
}

// The widest heads leave no byte of a small card's shared memory, and the others no register.
template <int kColumns>
NYBBLE_DEVICE const QueryTile& keep(const QueryTile& tile) {
  if constexpr (kColumns > 128) {
    return tile;
  } else {
    __shared__ __align__(16) std::byte bytes[sizeof tile];
    if (threadIdx.x == 0) reinterpret_cast<QueryTile&>(bytes) = tile;
    __syncthreads();
    return reinterpret_cast<const QueryTile&>(bytes);
  }
}

template <int kColumns>
__global__ __launch_bounds__(kThreads,
                             2) void tiled_kernel(const __grid_constant__ TiledAttention args) {
  constexpr Tiling kTiling = prefill_tiling(kColumns);
  constexpr int kRows = kTiling.query_rows;
  constexpr int kWarpRows = kRows / kWarps;
  using Softmax = WarpSoftmax<kColumns, kWarpRows / kMmaRows, kPage>;
  extern __shared__ __align__(16) Bf16 shared[];
  const Tile<kColumns> queries{shared};

  let_next_kernel_start();
  wait_for_previous_kernel();
  const QueryTile found = find_tile(args, blockIdx.x);
  const QueryTile& tile = keep<kColumns>(found);
  if (tile.queries.size() == 0) return;
#pragma unroll 1
  for (int step = 0; step < kRows; step += queries.kRowsAtOnce) {
    const int query = queries.own_row() + step;
    queries.fill_row_async(
        step, args.queries + args.offset(tile, query, args.query_columns) + queries.own_column(),
        query < tile.queries.size(), args.op.head_size);
  }

  const TileKeys source{args, tile};
  const Range pages = tile.pages();
  KeyRing<kColumns, kTiling.stages, TileKeys> ring(queries.from_row(kRows), source,
                                                   {pages.begin, pages.end});

  const int first_query = warp_index() * kWarpRows;
  if (first_query >= tile.queries.size()) {  // This warp has no queries, and only helps to copy.
    for (int page = pages.begin; page < pages.end; ++page) {
      ring.keys();
      ring.values();
    }
    return;
  }
  Softmax softmax;
  softmax.start(args.sinks, [&](int row) { return args.head(tile, first_query + row); });
  for (int page = pages.begin; page < pages.end; ++page) {
    typename Softmax::Scores scores = {};
    softmax.multiply(scores, queries.from_row(first_query), ring.keys());
    const bool has_mask = takes_mask(kColumns) && args.mask.first != nullptr;
    if (has_mask) add_mask<Softmax>(args, tile, first_query, page, scores);
    if (within_page(tile.seen_by_all, page).size() < kPage) {
      softmax.hide_unseen(scores, page * kPage,
                          [&](int row) { return args.seen_by(tile, first_query + row); });
    }
    const auto weights = softmax.weigh(scores, has_mask ? 1 : bits_per_score(args.op));
    softmax.add(weights, ring.values());
  }
  write_result(args, tile, first_query, softmax, queries.from_row(first_query));
}

}  // namespace

void launch_tiles(const TiledAttention& args, Stream stream) {
  with_tile_columns(args.tile_columns, [&]<int kColumns>() {
    launch(tiled_kernel<kColumns>,
           {.grid = args.tiles(),
            .threads = kThreads,
            .shared_bytes = prefill_tiling(kColumns).shared_bytes()},
           stream, args);
  });
}

}  // namespace nybble::cuda::attention
