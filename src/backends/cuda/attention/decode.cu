// Attention for few rows a sequence. A block takes one row, the query heads of one KV head, and a
// run of pages, of which each warp takes 16 keys. A second kernel merges the runs.
//
// Keys and values of this step are read from the input and never from the cache, which another
// block may be writing. So the norm, the rotation and the cache write need no launch of their own,
// however many rows a sequence has.

#include <bit>

#include "backends/cuda/attention/flash.cuh"
#include "backends/cuda/attention/head_transform.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kWarpKeys = kPage / kWarps;
constexpr int kPartialColumns = 4;
constexpr int kMergeThreads = 256;
constexpr int kMergeLoads = 5;  // In flight per thread.
constexpr int kMostMergeLanes = 8;

// Four columns of one head's softmax over some of the keys.
struct Partial {
  float4 sum{};
  float largest = kNoScore;
  float total = 0;

  NYBBLE_DEVICE static Partial load(const float* head, int column, int columns) {
    const float2 scalars = *reinterpret_cast<const float2*>(head + columns);
    return {*reinterpret_cast<const float4*>(head + column), scalars.x, scalars.y};
  }

  NYBBLE_DEVICE void store(float* head, int column, int columns) const {
    *reinterpret_cast<float4*>(head + column) = sum;
    if (column == 0) *reinterpret_cast<float2*>(head + columns) = {largest, total};
  }

  NYBBLE_DEVICE void merge(const Partial& other) {
    const float raised = fmaxf(largest, other.largest);
    const float a = fast_exp2(largest - raised);
    const float b = fast_exp2(other.largest - raised);
    *this = {{a * sum.x + b * other.sum.x, a * sum.y + b * other.sum.y, a * sum.z + b * other.sum.z,
              a * sum.w + b * other.sum.w},
             raised,
             a * total + b * other.total};
  }

  NYBBLE_DEVICE Partial of_lane_xor(int distance) const {
    const auto get = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    return {{get(sum.x), get(sum.y), get(sum.z), get(sum.w)}, get(largest), get(total)};
  }

  // A padding row has met no keys, and gives zeros.
  NYBBLE_DEVICE void finish(Bf16* to) const {
    const float scale = total == 0 ? 0 : __fdividef(1, total);
    *reinterpret_cast<uint2*>(to) = {pack_bf16(sum.x * scale, sum.y * scale),
                                     pack_bf16(sum.z * scale, sum.w * scale)};
  }
};

// A block's place in the grid.
struct Task {
  int row;
  int split;
  int kv_head;
  bool writes_cache;  // One of the blocks that share a KV head does.
  Range heads;

  NYBBLE_DEVICE explicit Task(const Sizes& sizes) : row(blockIdx.z), split(blockIdx.y) {
    kv_head = blockIdx.x / sizes.group_tiles();
    const int in_group = blockIdx.x % sizes.group_tiles() * kMmaRows;
    const int first = kv_head * sizes.group();
    writes_cache = in_group == 0;
    heads = {first + in_group, first + min(in_group + kMmaRows, sizes.group())};
  }

  NYBBLE_DEVICE Range pages(const Sizes& sizes, int position) const {
    return split_of(pages_of(sizes.visible({position, position + 1})), split, sizes.splits);
  }
};

// Brings the block's first page to L2 while the previous kernel still runs. What is read here may
// be out of date, so it bypasses L1, is checked against the table's size, and serves only as a
// hint.
NYBBLE_DEVICE void prefetch_first_page(const Arguments& args, const Task& task) {
  constexpr int kLineElements = 64;
  const int sequence = __ldcg(args.row_sequences + task.row);
  const int position = __ldcg(args.positions + task.row);
  if (!Range{0, args.sequences}.contains(sequence) ||
      !Range{0, args.table_pages * kPage}.contains(position)) {
    return;
  }
  const Range pages = task.pages(args, position);
  if (pages.size() == 0) return;
  const int page = __ldcg(args.pages_of_sequence(sequence) + pages.begin);
  const Bf16* first = args.cache + args.cache_offset(page, task.kv_head, false);
  for (int i = threadIdx.x * kLineElements; i < 2 * kPage * args.op.head_size;
       i += kThreads * kLineElements) {
    prefetch_to_l2(first + i);
  }
}

// Merges the warps' results through `scratch`, and writes the output or this split's part of it.
template <int kColumns>
NYBBLE_DEVICE void write_result(const Arguments& args, const Task& task,
                                const WarpSoftmax<kColumns, 1, kWarpKeys>& softmax,
                                float* scratch) {
  const auto result_of = [&](int warp, int head) {
    return scratch + (warp * kMmaRows + head) * Tile<kColumns>::kRowElements;
  };
  __syncthreads();
#pragma unroll
  for (int lane_row = 0; lane_row < 2; ++lane_row) {
    const float total = softmax.total(lane_row);
    if (softmax.row_of(lane_row) >= task.heads.size()) continue;
    float* own = result_of(warp_index(), softmax.row_of(lane_row)) + softmax.first_column();
#pragma unroll
    for (int octet = 0; octet < kColumns / 8; ++octet) {
      *reinterpret_cast<float2*>(own + 8 * octet) = softmax.sum_pair(lane_row, octet);
    }
    *reinterpret_cast<float2*>(own + kColumns) = {softmax.largest[lane_row], total};
  }
  __syncthreads();

  constexpr int kHeadItems = kColumns / kPartialColumns;
#pragma unroll 2
  for (int item = threadIdx.x; item < task.heads.size() * kHeadItems; item += kThreads) {
    const int column = item % kHeadItems * kPartialColumns;
    if (column >= args.op.head_size) continue;
    Partial result = Partial::load(result_of(0, item / kHeadItems), column, kColumns);
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      result.merge(Partial::load(result_of(warp, item / kHeadItems), column, kColumns));
    }
    const int head = task.heads.begin + item / kHeadItems;
    if (args.splits == 1) {
      result.finish(args.output + args.output_offset(task.row, head) + column);
    } else {
      result.store(args.partials + args.partial_offset(task.row, head, task.split), column,
                   args.op.head_size);
    }
  }
}

template <int kColumns>
__global__ __launch_bounds__(kThreads) void decode_kernel(const __grid_constant__ Arguments args) {
  constexpr Tiling kTiling = decode_tiling(kColumns);
  static_assert(kTiling.stages * kPage * sizeof(Bf16) >= kWarps * kMmaRows * sizeof(float),
                "the ring is reused for the warps' results");
  extern __shared__ __align__(16) Bf16 shared[];
  const Tile<kColumns> queries{shared};
  const Tile<kColumns> stages = queries.from_row(kTiling.query_rows);
  const int head_size = args.op.head_size;

  let_next_kernel_start();
  const Task task(args);
  HeadTransform<kColumns> transform(args);
  prefetch_first_page(args, task);
  wait_for_previous_kernel();

  const int sequence = args.row_sequences[task.row];
  const int position = args.positions[task.row];
  queries.template fill_async<kMmaRows>({0, task.heads.size()}, head_size, [&](int head) {
    return args.qkv + args.qkv_offset(task.row, task.heads.begin + head);
  });
  commit_async_copies();

  const Range pages = sequence < 0 ? Range{} : task.pages(args, position);
  const Range visible = args.visible({position, position + 1});
  const int earlier_rows = sequence < 0 ? 0 : task.row - args.spans[sequence].x;
  const Range fresh{max(position - earlier_rows, visible.begin), position + 1};

  const auto fill = [&](Tile<kColumns> tile, int page, bool values) {
    const Bf16* cached = args.cached(sequence, page, task.kv_head, values);
    const int head = args.op.heads + (values ? args.op.kv_heads : 0) + task.kv_head;
    const int first_row = task.row - position + page * kPage;
    tile.template fill_async<kPage>(within_page(visible, page), head_size, [&](int token) {
      return token < within_page(fresh, page).begin
                 ? cached + token * head_size
                 : args.qkv + args.qkv_offset(first_row + token, head);
    });
  };
  PageRing<kColumns, kTiling.stages, decltype(fill)> ring(stages, pages, fill);

  transform.turn_to(position);
  ring.wait_for_earlier_copies();
#pragma unroll 2
  for (int head = warp_index(); head < task.heads.size(); head += kWarps) {
    transform.store(transform.apply(transform.load(queries.row(head)), false), queries.row(head));
  }

  // Copies the row's own key or value from the tile to the cache.
  const auto append = [&](Tile<kColumns> tile, int page, bool values) {
    const int column = threadIdx.x * kChunk;
    if (!task.writes_cache || page != position / kPage || column >= head_size) return;
    Bf16* to = args.cached(sequence, page, task.kv_head, values) + position % kPage * head_size;
    *reinterpret_cast<uint4*>(to + column) =
        *reinterpret_cast<const uint4*>(tile.row(position % kPage) + column);
  };

  WarpSoftmax<kColumns, 1, kWarpKeys> softmax;
  const int first_key = warp_index() * kWarpKeys;
  for (int page = pages.begin; page < pages.end; ++page) {
    const Tile<kColumns> keys = ring.keys(page);
    if (const Range raw = within_page(fresh, page); raw.begin < kPage) {
      for (int token = max(raw.begin, 0) + warp_index(); token < min(raw.end, kPage);
           token += kWarps) {
        transform.turn_to(page * kPage + token);
        transform.store(transform.apply(transform.load(keys.row(token)), true), keys.row(token));
      }
      __syncthreads();
      append(keys, page, false);
    }
    const Range seen = within_page(visible, page);
    const auto weights =
        softmax.weigh(queries, keys.from_row(first_key), args.bits_per_score(), true,
                      [&](int) { return Range{seen.begin - first_key, seen.end - first_key}; });
    const Tile<kColumns> values = ring.values(page);
    append(values, page, true);
    softmax.add(weights, values.from_row(first_key));
  }
  write_result(args, task, softmax, reinterpret_cast<float*>(stages.first));
}

// `lanes` neighbouring lanes share four columns of one head, and take its splits in turn.
__global__ __launch_bounds__(kMergeThreads) void merge_kernel(
    const __grid_constant__ Arguments args, int lanes) {
  let_next_kernel_start();
  const int thread = grid_thread();
  const int element = thread / lanes * kPartialColumns;
  const int head = element / args.op.head_size;  // Counted through all rows.
  const int column = element % args.op.head_size;
  const int splits = head < args.rows * args.op.heads ? args.splits : 0;
  const int first_split = thread % lanes;
  wait_for_previous_kernel();

  Partial result;
  for (int first = first_split; first < splits; first += kMergeLoads * lanes) {
    Partial loaded[kMergeLoads];
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      const int split = first + i * lanes;
      if (split >= splits) continue;
      loaded[i] = Partial::load(args.partials + args.partial_offset(0, head, split), column,
                                args.op.head_size);
    }
#pragma unroll
    for (const Partial& partial : loaded) result.merge(partial);
  }
  for (int distance = 1; distance < lanes; distance *= 2)
    result.merge(result.of_lane_xor(distance));
  if (splits > 0 && first_split == 0) result.finish(args.output + element);
}

void launch_decode(const Plan& plan, const LaunchArgs& launch_args) {
  const Arguments args(plan, launch_args);
  with_tile_columns(args.tile_columns, [&]<int kColumns>() {
    launch(decode_kernel<kColumns>,
           {.grid = dim3(args.op.kv_heads * args.group_tiles(), args.splits, args.rows),
            .threads = kThreads,
            .shared_bytes = decode_tiling(kColumns).shared_bytes()},
           launch_args.stream, args);
  });
  if (args.splits == 1) return;
  const int lanes =
      std::bit_ceil<unsigned>(std::min(ceil_div(args.splits, kMergeLoads), +kMostMergeLanes));
  const int threads = args.output_offset(args.rows, 0) / kPartialColumns * lanes;
  launch(merge_kernel, {.grid = ceil_div(threads, kMergeThreads), .threads = kMergeThreads},
         launch_args.stream, args, lanes);
}

}  // namespace
}  // namespace attention

std::vector<NamedLaunch> decode_launches() {
  return {{"cuda.attention.decode", attention::launch_decode}};
}

}  // namespace nybble::cuda
