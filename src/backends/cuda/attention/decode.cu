// Attention for few rows a sequence. A block takes one row, the query heads of one KV head, and a
// share of the pages, of which each warp takes 16 keys. A second kernel merges the shares.
//
// Keys and values of this step are read from the input and never from the cache, which another
// block may be writing. So the norm, the rotation and the cache write need no launch of their own,
// however many rows a sequence has. A latent cache is the exception: there, prefill's append kernel
// runs first.
//
// At a short context the time is all latency. So a block finds its pages and starts to copy them
// while the kernel before it still runs, and afterwards waits only for the step's own rows.

#include <bit>

#include "backends/cuda/attention/flash.cuh"
#include "backends/cuda/attention/head_transform.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/hopper.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kWarpKeys = kPage / kWarps;
constexpr int kWarpHeads = kMmaRows / kWarps;
constexpr int kPartialColumns = 4;

constexpr int kMergeLoads = 5;  // In flight per thread.
constexpr int kMostMergeLanes = 8;
constexpr int kMostMergeThreads = kLatentColumns;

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

  template <int kCount>
  NYBBLE_DEVICE static Partial merge(const Partial (&parts)[kCount]) {
    Partial whole;
#pragma unroll
    for (const Partial& part : parts) whole.largest = fmaxf(whole.largest, part.largest);
#pragma unroll
    for (const Partial& part : parts) whole.add(part);
    return whole;
  }

  // Across each run of `lanes` lanes.
  NYBBLE_DEVICE Partial merge_lanes(int lanes) const {
    Partial whole{.largest = reduce_lanes(largest, lanes, Largest{})};
    whole.add(*this);
    const auto summed = [&](float x) { return reduce_lanes(x, lanes, Sum{}); };
    return {{summed(whole.sum.x), summed(whole.sum.y), summed(whole.sum.z), summed(whole.sum.w)},
            whole.largest,
            summed(whole.total)};
  }

  // No score of `part` exceeds `largest`.
  NYBBLE_DEVICE void add(const Partial& part) {
    const float share = fast_exp2(part.largest - largest);
    sum = {sum.x + share * part.sum.x, sum.y + share * part.sum.y, sum.z + share * part.sum.z,
           sum.w + share * part.sum.w};
    total += share * part.total;
  }

  // `lane_distance` is `round_pairs`'s.
  NYBBLE_DEVICE uint2 finish(const AttentionOp& op, int lane_distance) const {
    const float scale = final_scale(op, total);
    uint32_t pairs[] = {pack_bf16(sum.x * scale, sum.y * scale),
                        pack_bf16(sum.z * scale, sum.w * scale)};
    round_pairs<Format::nvfp4, Format::fp8>({op.output_format, op.output_amax}, pairs,
                                            lane_distance);
    return {pairs[0], pairs[1]};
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

  // Rows past the block's heads repeat its last.
  NYBBLE_DEVICE int head(int index) const { return min(heads.begin + index, heads.end - 1); }

  // Writes the output, or this split's part of it.
  NYBBLE_DEVICE void write(const Arguments& args, const Partial& result, int index,
                           int column) const {
    if (args.splits == 1) {
      *reinterpret_cast<uint2*>(args.output + args.output_offset(row, head(index)) + column) =
          result.finish(args.op, 1);
    } else {
      result.store(args.partials + args.partial_offset(row, head(index), split), column,
                   args.op.head_size);
    }
  }
};

// One row's keys and values in the cache.
struct CachedKeys {
  const Arguments& args;
  int sequence;
  int kv_head;
  Range tokens;

  NYBBLE_DEVICE int look_up(int page) const { return args.page_id(sequence, page); }

  template <int kColumns>
  NYBBLE_DEVICE void fill(Tile<kColumns> tile, int page, int page_id, bool values) const {
    tile.fill_page_async(args.op, args.cached(page_id, kv_head, values), args.token_bytes(),
                         within_page(tokens, page));
  }
};

// Puts a fresh key or value in `row` as the cache would give it back, and in `slot` unless that is
// null.
template <class Transform>
NYBBLE_DEVICE void place_fresh(const AttentionOp& op, const Transform& transform,
                               const typename Transform::Head& head, float scale, Bf16* row,
                               uint8_t* slot) {
  if (op.fp8_cache) {
    transform.store_as_cached_codes(head, scale, row);
    if (slot != nullptr) transform.store_codes(head, scale, slot);
  } else {
    transform.store(head, row);
    if (slot != nullptr) transform.store(head, reinterpret_cast<Bf16*>(slot));
  }
}

// Merges the warps' results through `scratch`.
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
#pragma unroll 1
  for (int item = threadIdx.x; item < task.heads.size() * kHeadItems; item += kThreads) {
    const int column = item % kHeadItems * kPartialColumns;
    if (column >= args.op.head_size) continue;
    Partial of_warp[kWarps];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      of_warp[warp] = Partial::load(result_of(warp, item / kHeadItems), column, kColumns);
    }
    const Partial result = Partial::merge(of_warp);
    task.write(args, result, item / kHeadItems, column);
  }
}

template <int kColumns>
__global__ __launch_bounds__(kThreads,
                             1) void decode_kernel(const __grid_constant__ Arguments args) {
  constexpr Tiling kTiling = decode_tiling(kColumns);
  static_assert(kTiling.stages * kPage * sizeof(Bf16) >= kWarps * kMmaRows * sizeof(float),
                "the ring is reused for the warps' results");
  extern __shared__ __align__(16) Bf16 shared[];
  const Tile<kColumns> fresh_keys{shared};
  const Tile<kColumns> fresh_values = fresh_keys.from_row(kWarps);
  const Tile<kColumns> queries = fresh_values.from_row(kWarps);
  const Tile<kColumns> stages = queries.from_row(kMmaRows);
  const AttentionOp& op = args.op;
  const int warp = warp_index();

  const Task task(args);
  const int sequence = args.row_sequences[task.row];
  const int position = args.positions[task.row];
  HeadTransform<kColumns> transform(args);
  const RowKeys keys(op, position, sequence < 0 ? 0 : task.row - args.spans[sequence].x);
  const Pages pages = sequence < 0 ? Pages{} : keys.dealt_to(task.split, args.splits);
  const CachedKeys source{args, sequence, task.kv_head, keys.cached};
  KeyRing<kColumns, kTiling.stages, CachedKeys> ring(stages, source, pages);
#if __CUDA_ARCH__ >= 900
  constexpr int kPrefetchedPages = 4;
  if (const int page = pages.begin + threadIdx.x * pages.step;
      threadIdx.x < kPrefetchedPages && page < pages.end) {
    prefetch_bulk_to_l2(args.cached(source.look_up(page), task.kv_head, false),
                        2 * kPage * args.token_bytes());
  }
#endif
  // Memory serves in order of arrival, so the next kernel's weights should queue behind these.
  let_next_kernel_start();

  // A warp takes every kWarps-th fresh token, from the row's own backwards.
  const bool takes_fresh = sequence >= 0 && keys.takes_fresh(task.split, args.splits);
  const int fresh_tokens = takes_fresh ? keys.fresh.size() : 0;
  uint8_t* slot = nullptr;
  if (takes_fresh && task.writes_cache && warp == 0) {
    slot = args.cached(source.look_up(page_of(position)), task.kv_head, false) +
           position % kPage * args.token_bytes();
  }
  transform.turn_to(position);
  WarpSoftmax<kColumns, 1, kWarpKeys> softmax;
  softmax.start(task.split == 0 && warp == 0 ? args.sinks : nullptr,
                [&](int index) { return task.head(index); });
  for (int i = threadIdx.x; i < kTiling.query_rows * queries.kRowElements / kChunk; i += kThreads) {
    reinterpret_cast<uint4*>(shared)[i] = {};
  }
  __syncthreads();
  wait_for_previous_kernel();

  using RawHead = typename HeadTransform<kColumns>::RawHead;
  const auto load = [&](int rows_back, int head) {
    return transform.load(args.qkv + args.qkv_offset(task.row - rows_back, head));
  };
  RawHead heads[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) heads[i] = load(0, task.head(i * kWarps + warp));
  RawHead key{};
  RawHead value{};
  const auto load_fresh = [&](int rows_back) {
    if (rows_back >= fresh_tokens) return;
    key = load(rows_back, op.heads + task.kv_head);
    value = load(rows_back, op.heads + op.kv_heads + task.kv_head);
  };
  load_fresh(warp);
#pragma unroll
  for (int i = 0; i < kWarpHeads; i += 2) {
    if (i * kWarps >= task.heads.size()) break;
    const auto even = transform.apply(heads[i], false);  // Two hide each other's latency.
    const auto odd = transform.apply(heads[i + 1], false);
    transform.store(even, queries.row(i * kWarps + warp));
    transform.store(odd, queries.row((i + 1) * kWarps + warp));
  }

  if (takes_fresh) __syncthreads();
#pragma unroll 1
  for (int rows_back = warp; rows_back < fresh_tokens; rows_back += kWarps) {
    if (rows_back > 0) transform.turn_to(position - rows_back);
    place_fresh(op, transform, transform.apply(key, true), op.key_scale, fresh_keys.row(warp),
                slot);
    place_fresh(op, transform, transform.widen(value), op.value_scale, fresh_values.row(warp),
                slot == nullptr ? nullptr : slot + kPage * args.token_bytes());
    slot = nullptr;
    load_fresh(rows_back + kWarps);
    __syncwarp();
    // The other rows of these tiles hold anything finite, and get a weight of zero.
    softmax.add(softmax.weigh(queries, fresh_keys, bits_per_score(op), {warp, warp + 1}),
                fresh_values);
    __syncwarp();
  }

  const int first_key = warp * kWarpKeys;
  for (int page = pages.begin; page < pages.end; page += pages.step) {
    const Range tokens = within_page(keys.cached, page);
    const auto weights = softmax.weigh(queries, ring.keys().from_row(first_key), bits_per_score(op),
                                       {tokens.begin - first_key, tokens.end - first_key});
    softmax.add(weights, ring.values().from_row(first_key));
  }
  write_result(args, task, softmax, reinterpret_cast<float*>(stages.first));
}

// Latent heads are too wide for one warp's registers. So each warp weighs all keys of a page, and
// sums a quarter of the columns.
__global__ __launch_bounds__(kThreads) void latent_kernel(const __grid_constant__ Arguments args) {
  constexpr int kWarpColumns = kLatentColumns / kWarps;
  extern __shared__ __align__(16) Bf16 shared[];
  const Tile<kLatentColumns> queries{shared};
  const Tile<kLatentColumns> keys = queries.from_row(kMmaRows);
  const int first_column = warp_index() * kWarpColumns;
  __builtin_assume(!args.op.rounds_output());  // The op refuses that; this drops its code.

  let_next_kernel_start();
  const Task task(args);
  WarpSoftmax<kWarpColumns, 1, kPage> softmax;
  softmax.start(task.split == 0 ? args.sinks : nullptr,
                [&](int index) { return task.head(index); });
  wait_for_previous_kernel();

  const int sequence = args.row_sequences[task.row];
  const int position = args.positions[task.row];
  const RowKeys row_keys(args.op, position, RowKeys::kAllCached);
  const Pages pages = sequence < 0 ? Pages{} : row_keys.dealt_to(task.split, args.splits);
  if (pages.begin < pages.end) {
    queries.fill_async<kMmaRows>(args.output + args.output_offset(task.row, task.heads.begin),
                                 args.op.head_size, {0, task.heads.size()}, args.op.head_size);
  }
  for (int page = pages.begin; page < pages.end; page += pages.step) {
    const Range seen = within_page(row_keys.cached, page);
    keys.fill_page_async(args.op, args.cached(args.page_id(sequence, page), task.kv_head, false),
                         args.token_bytes(), seen);
    commit_async_copies();
    wait_for_async_copies<0>();
    if (args.op.fp8_cache) keys.widen_codes();
    __syncthreads();
    softmax.add(softmax.weigh(queries, keys, bits_per_score(args.op), seen),
                Tile<kLatentColumns>{keys.first + first_column});
    __syncthreads();
  }

#pragma unroll
  for (int lane_row = 0; lane_row < 2; ++lane_row) {
    const float total = softmax.total(lane_row);
#pragma unroll
    for (int octet = 0; octet < kWarpColumns / 8; ++octet) {
      const float2 own = softmax.sum_pair(lane_row, octet);
      const Partial result{{own.x, own.y, __shfl_down_sync(kAllLanes, own.x, 1),
                            __shfl_down_sync(kAllLanes, own.y, 1)},
                           softmax.largest[lane_row],
                           total};
      const int column = first_column + 8 * octet + softmax.first_column();
      if (column % kPartialColumns == 0 && column < args.op.head_size &&
          softmax.row_of(lane_row) < task.heads.size()) {
        task.write(args, result, softmax.row_of(lane_row), column);
      }
    }
  }
}

// A block takes one head of one row. Neighbouring lanes share four columns, and take the splits in
// turn.
__global__ __launch_bounds__(kMostMergeThreads) void merge_kernel(
    const __grid_constant__ Arguments args, int log2_lanes) {
  let_next_kernel_start();
  const int lanes = min(1 << log2_lanes, kMostMergeLanes);  // The bound drops dead shuffles.
  const int head = blockIdx.x;                              // Counted through all rows.
  const int column = (threadIdx.x >> log2_lanes) * kPartialColumns;
  const int splits = column < args.op.head_size ? args.splits : 0;
  const int first_split = threadIdx.x & (lanes - 1);
  const float* partials = args.partials + args.partial_offset(0, head, 0);
  wait_for_previous_kernel();

  Partial result;
#pragma unroll 1
  for (int first = first_split; first < splits; first += kMergeLoads * lanes) {
    Partial parts[kMergeLoads + 1] = {result};
#pragma unroll
    for (int i = 0; i < kMergeLoads; ++i) {
      const int split = first + i * lanes;
      if (split >= splits) continue;
      parts[i + 1] =
          Partial::load(partials + split * args.partial_floats(), column, args.op.head_size);
    }
    result = Partial::merge(parts);
  }
  const uint2 columns = result.merge_lanes(lanes).finish(args.op, lanes);
  if (splits > 0 && first_split == 0) {
    *reinterpret_cast<uint2*>(args.output + args.output_offset(0, head) + column) = columns;
  }
}

void launch_splits(void (*kernel)(Arguments), Tiling tiling, const Arguments& args, Stream stream) {
  if (args.op.keys_are_values) launch_append(args, true, stream);
  launch(kernel,
         {.grid = dim3(args.op.kv_heads * args.group_tiles(), args.splits, args.rows),
          .threads = kThreads,
          .shared_bytes = tiling.shared_bytes()},
         stream, args);
  if (args.splits == 1) return;
  const int most_lanes = args.op.keys_are_values ? kMostMergeLanes / 2 : kMostMergeLanes;
  const unsigned lanes = std::min(ceil_div(args.splits, kMergeLoads), most_lanes);
  const int log2_lanes = std::bit_width(lanes - 1);
  const int threads = round_up(args.op.head_size / kPartialColumns << log2_lanes, kWarpThreads);
  launch(merge_kernel, {.grid = args.rows * args.op.heads, .threads = threads}, stream, args,
         log2_lanes);
}

void launch_decode(const Plan& plan, const LaunchArgs& launch_args) {
  const Arguments args(plan.parameters<Sizes>(), launch_args);
  with_tile_columns(args.tile_columns, [&]<int kColumns>() {
    launch_splits(decode_kernel<kColumns>, decode_tiling(kColumns), args, launch_args.stream);
  });
}

void launch_latent(const Plan& plan, const LaunchArgs& args) {
  launch_splits(latent_kernel, latent_tiling(kLatentColumns),
                Arguments(plan.parameters<Sizes>(), args), args.stream);
}

}  // namespace
}  // namespace attention

std::vector<NamedLaunch> decode_launches() {
  return {{"cuda.attention.decode", attention::launch_decode},
          {"cuda.attention.latent", attention::launch_latent}};
}

}  // namespace nybble::cuda
