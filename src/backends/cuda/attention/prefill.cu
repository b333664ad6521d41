// Attention for many rows a sequence. One kernel puts keys and values in the cache, and the
// prepared queries in the output. In the next, a block replaces a tile of queries with its results.

#include "backends/cuda/attention/flash.cuh"
#include "backends/cuda/attention/head_transform.cuh"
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
};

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

// Passes a warp's results through its own queries' place, so that they leave in whole sectors.
template <int kColumns, int kTiles>
NYBBLE_DEVICE void write_result(const QueryTile& tile, int first_index,
                                const WarpSoftmax<kColumns, kTiles, kPage>& softmax,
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
    __syncwarp();
    const int index = first_index + softmax.row_of(lane_row);
    if (index >= tile.queries.size()) continue;
    Bf16* to = tile.in_output(index);
    for (int column = lane_index() % softmax.kRowLanes * kChunk; column < tile.args.op.head_size;
         column += softmax.kRowLanes * kChunk) {
      *reinterpret_cast<uint4*>(to + column) = *reinterpret_cast<const uint4*>(own + column);
    }
  }
}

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

  // Later tiles have more keys, so they start first.
  const int slot = (gridDim.x - 1 - blockIdx.x) / args.op.kv_heads;
  const int sequence = find_sequence(args, slot, kRows);
  if (sequence < 0) return;
  const int2 span = args.spans[sequence];
  const int first_query =
      (slot - slots_of(sequence, {span.x, span.x + span.y}, args.group(), kRows).begin) * kRows;
  const QueryTile tile{.args = args,
                       .kv_head = static_cast<int>(blockIdx.x % args.op.kv_heads),
                       .first_row = span.x,
                       .first_position = args.positions[span.x],
                       .queries = {first_query, min(first_query + kRows, span.y * args.group())}};
#pragma unroll 1
  for (int step = 0; step < kRows; step += queries.kRowsAtOnce) {
    const int index = queries.own_row() + step;
    queries.fill_row_async(step, tile.in_output(index) + queries.own_column(),
                           index < tile.queries.size(), args.op.head_size);
  }

  const Range positions{tile.position(0), tile.position(tile.queries.size() - 1) + 1};
  const Range seen_by_all{args.visible({positions.end - 1, positions.end}).begin,
                          positions.begin + 1};
  const CachedKeys source{args, sequence, tile.kv_head, args.visible(positions)};
  const Stretches pages{page_of(source.visible.begin), page_of(positions.end - 1) + 1};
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
                      within_page(seen_by_all, page).size() < kPage, [&](int row) {
                        const int position = tile.position(first_index + row);
                        return within_page(args.visible({position, position + 1}), page);
                      });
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
