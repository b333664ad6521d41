// Attention for many rows a sequence. One kernel puts keys and values in the cache, and the
// prepared queries in the output. In the next, a block replaces a tile of queries with its results.

#include "backends/cuda/attention/head_transform.cuh"
#include "backends/cuda/attention/query_tile.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kWarpHeads = 4;  // Loaded together, to keep enough bytes in flight.
constexpr int kBlockHeads = kWarps * kWarpHeads;
constexpr int kFewRows = 128;  // Up to here, a row's heads are shared among blocks.

template <int kColumns>
__global__ __launch_bounds__(kThreads,
                             1) void append_kernel(const __grid_constant__ Arguments args) {
  let_next_kernel_start();
  HeadTransform<kColumns> transform(args);
  wait_for_previous_kernel();

  const AttentionOp& op = args.op;
  const int row = blockIdx.x;
  const int sequence = args.row_sequences[row];
  const int position = args.positions[row];
  if (sequence < 0) {
    auto* zeros = reinterpret_cast<uint4*>(args.output + args.output_offset(row, 0));
    for (int i = threadIdx.x; i < op.heads * op.head_size / kChunk; i += kThreads) zeros[i] = {};
    return;
  }
  uint8_t* cached = args.cached(args.page_id(sequence, page_of(position)), 0, false) +
                    position % kPage * args.token_bytes();
  transform.turn_to(position);

  const int all_heads = op.heads + op.cached_heads();
  for (int first = blockIdx.y * kBlockHeads + warp_index(); first < all_heads;
       first += gridDim.y * kBlockHeads) {
    typename HeadTransform<kColumns>::Head heads[kWarpHeads];
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = min(first + i * kWarps, all_heads - 1);
      heads[i] = transform.load(args.qkv + args.qkv_offset(row, head));
    }
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = first + i * kWarps;
      if (head >= all_heads) break;
      const bool is_query = head < op.heads;
      const bool is_value = head >= op.heads + op.kv_heads;
      const int kv_head = head - op.heads - (is_value ? op.kv_heads : 0);
      if (!is_value) heads[i] = transform.apply(heads[i], !is_query);
      uint8_t* slot = cached + args.cache_offset(0, kv_head, is_value);
      if (op.fp8_cache && !is_query) {
        transform.store_codes(heads[i], is_value ? op.value_scale : op.key_scale, slot);
      } else {
        transform.store(heads[i], is_query ? args.output + args.output_offset(row, head)
                                           : reinterpret_cast<Bf16*>(slot));
      }
    }
  }
}

// Here a stretch is a page of the cache.
struct CachedKeys {
  const Arguments& args;
  int sequence;
  int kv_head;
  Range visible;

  NYBBLE_DEVICE int look_up(int page) const { return args.page_id(sequence, page); }

  template <int kColumns>
  NYBBLE_DEVICE void fill(Tile<kColumns> tile, int page, int page_id, bool values) const {
    tile.fill_from_cache_async(args, args.cached(page_id, kv_head, values),
                               within_page(visible, page));
  }
};

template <int kColumns>
__global__ __launch_bounds__(kThreads,
                             2) void prefill_kernel(const __grid_constant__ Arguments args) {
  constexpr Tiling kTiling = prefill_tiling(kColumns);
  constexpr int kRows = kTiling.query_rows;
  constexpr int kWarpRows = kRows / kWarps;
  extern __shared__ __align__(16) Bf16 shared[];
  const Tile<kColumns> queries{shared};

  let_next_kernel_start();
  wait_for_previous_kernel();

  const QueryTile tile = find_tile(args, blockIdx.x, kRows);
  if (tile.sequence < 0) return;
#pragma unroll 1
  for (int step = 0; step < kRows; step += queries.kRowsAtOnce) {
    const int index = queries.own_row() + step;
    queries.fill_row_async(step, tile.in_output(index) + queries.own_column(),
                           index < tile.queries.size(), args.op.head_size);
  }

  const Range seen_by_all = tile.seen_by_all();
  const CachedKeys source{args, tile.sequence, tile.kv_head, args.visible(tile.positions())};
  const Stretches pages = tile.pages(1);
  KeyRing<kColumns, kTiling.stages, CachedKeys> ring(queries.from_row(kRows), source, pages);

  const int first_index = warp_index() * kWarpRows;
  if (first_index >= tile.queries.size()) {  // This warp has no queries, and only helps to copy.
    for (int page = pages.begin; page < pages.end; ++page) {
      ring.keys();
      ring.values();
    }
    return;
  }
  WarpSoftmax<kColumns, kWarpRows / kMmaRows, kPage> softmax;
  softmax.start_with_sinks(args.sinks, [&](int row) { return tile.head(first_index + row); });
  for (int page = pages.begin; page < pages.end; ++page) {
    const auto weights =
        softmax.weigh(queries.from_row(first_index), ring.keys(), args.bits_per_score(),
                      within_page(seen_by_all, page).size() < kPage,
                      [&](int row) { return within_page(tile.seen_by(first_index + row), page); });
    softmax.add(weights, ring.values());
  }
  write_result(tile, first_index, softmax, queries.from_row(first_index));
}

void launch_prefill(const Plan& plan, const LaunchArgs& launch_args) {
  const Arguments args(plan, launch_args);
  launch_append(args, launch_args.stream);
  if (args.sequences == 0) return;
  with_tile_columns(args.tile_columns, [&]<int kColumns>() {
    constexpr Tiling kTiling = prefill_tiling(kColumns);
    launch(prefill_kernel<kColumns>,
           {.grid = slot_count(args, kTiling.query_rows) * args.op.kv_heads,
            .threads = kThreads,
            .shared_bytes = kTiling.shared_bytes()},
           launch_args.stream, args);
  });
}

}  // namespace

void launch_append(const Arguments& args, Stream stream) {
  const int heads = args.op.heads + args.op.cached_heads();
  const dim3 grid(args.rows, args.rows <= kFewRows ? ceil_div(heads, kBlockHeads) : 1);
  const auto append = [&]<int kColumns>() {
    launch(append_kernel<kColumns>, {.grid = grid, .threads = kThreads}, stream, args);
  };
  if (args.tile_columns == kLatentColumns) return append.operator()<kLatentColumns>();
  with_tile_columns(args.tile_columns, append);
}

}  // namespace attention

std::vector<NamedLaunch> prefill_launches() {
  return {{"cuda.attention.prefill", attention::launch_prefill}};
}

}  // namespace nybble::cuda
