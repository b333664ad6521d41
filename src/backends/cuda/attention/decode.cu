// Attention for few rows a sequence. A block takes one row, the query heads of one KV head, and a
// share of the pages, of which each warp takes 16 keys. A second kernel merges the shares.
//
// Keys and values of this step are read from the input and never from the cache, which another
// block may be writing. So the norm, the rotation and the cache write need no launch of their own,
// however many rows a sequence has. FP8 and latent caches are the exception: there, prefill's
// append kernel runs first.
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

// Where one row's keys and values come from and go to.
struct RowSource {
  const Arguments& args;
  const Task& task;
  int sequence;
  int position;
  RowKeys keys;

  // Does not wait to learn whether the stretch is fresh, since that takes a load of its own.
  NYBBLE_DEVICE int look_up(int stretch) const {
    return args.page_id(sequence, min(stretch, keys.last_page()));
  }

  template <int kColumns>
  NYBBLE_DEVICE void fill(Tile<kColumns> tile, int stretch, int page_id, bool values) const {
    const int head = args.op.heads + (values ? args.op.kv_heads : 0) + task.kv_head;
    const int first_row = task.row - position + keys.page(stretch) * kPage;
    const uint8_t* cached = args.cached(page_id, task.kv_head, values);
    if (args.op.fp8_cache)
      return tile.fill_codes_async(cached, keys.tokens(stretch), args.op.head_size);
    const bool fresh = keys.is_fresh(stretch);
    tile.template fill_async<kPage>(
        fresh ? args.qkv + args.qkv_offset(first_row, head) : reinterpret_cast<const Bf16*>(cached),
        fresh ? args.qkv_columns() : args.op.head_size, keys.tokens(stretch), args.op.head_size);
  }

  // Copies the row's own key or value, which is in the last stretch, to the cache.
  template <int kColumns>
  NYBBLE_DEVICE void append(Tile<kColumns> tile, int stretch, bool values) const {
    const int column = threadIdx.x * kChunk;
    if (stretch <= keys.last_page() || !task.writes_cache || column >= args.op.head_size) return;
    const int token = position - keys.last_page() * kPage;
    auto* page = reinterpret_cast<Bf16*>(args.cached(look_up(stretch), task.kv_head, values));
    *reinterpret_cast<uint4*>(page + (token * args.op.head_size + column)) =
        *reinterpret_cast<const uint4*>(tile.row(token) + column);
  }
};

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
  const Tile<kColumns> queries{shared};
  const Tile<kColumns> stages = queries.from_row(kTiling.query_rows);
  const bool appended = args.op.fp8_cache;

  const Task task(args);
  const int sequence = args.row_sequences[task.row];
  const int position = args.positions[task.row];
  HeadTransform<kColumns> transform(args);
  const int earlier_rows = sequence < 0 ? 0 : task.row - args.spans[sequence].x;
  const RowKeys keys(args, position, appended ? RowKeys::kAllCached : earlier_rows);
  const Stretches stretches = sequence < 0 ? Stretches{} : keys.dealt_to(task.split, args.splits);
  const RowSource source{args, task, sequence, position, keys};
  KeyRing<kColumns, kTiling.stages, RowSource> ring(stages, source, stretches);
  // The stretches before this one hold nothing that this step writes.
  const int settled = appended ? page_of(position - earlier_rows) : page_of(keys.first_fresh) + 1;
  ring.prime(settled);
#if __CUDA_ARCH__ >= 900
  constexpr int kPrefetchedStretches = 4;
  if (const int stretch = stretches.begin + threadIdx.x * stretches.step;
      threadIdx.x < kPrefetchedStretches && stretch < min(stretches.end, settled)) {
    prefetch_bulk_to_l2(args.cached(source.look_up(stretch), task.kv_head, false),
                        2 * kPage * args.token_bytes());
  }
#endif
  // Memory serves in order of arrival, so the next kernel's weights should queue behind these.
  let_next_kernel_start();

  transform.turn_to(position);
  WarpSoftmax<kColumns, 1, kWarpKeys> softmax;
  softmax.start(task.split == 0 && warp_index() == 0 ? args.sinks : nullptr,
                [&](int index) { return task.head(index); });
  for (int i = threadIdx.x; i < kMmaRows * queries.kRowElements / kChunk; i += kThreads) {
    reinterpret_cast<uint4*>(queries.first)[i] = {};
  }
  __syncthreads();
  wait_for_previous_kernel();

  typename HeadTransform<kColumns>::RawHead heads[kWarpHeads];
#pragma unroll
  for (int i = 0; i < kWarpHeads; ++i) {
    heads[i] =
        transform.load(args.qkv + args.qkv_offset(task.row, task.head(i * kWarps + warp_index())));
  }
  ring.prime();
#pragma unroll
  for (int i = 0; i < kWarpHeads; i += 2) {
    if (i * kWarps >= task.heads.size()) break;
    const auto even = transform.apply(heads[i], false);  // Two hide each other's latency.
    const auto odd = transform.apply(heads[i + 1], false);
    transform.store(even, queries.row(i * kWarps + warp_index()));
    transform.store(odd, queries.row((i + 1) * kWarps + warp_index()));
  }

  const int first_key = warp_index() * kWarpKeys;
  for (int stretch = stretches.begin; stretch < stretches.end; stretch += stretches.step) {
    const Range tokens = keys.tokens(stretch);
    const Tile<kColumns> key_tile = ring.keys();
    if (keys.is_fresh(stretch)) {
#pragma unroll 1
      for (int token = tokens.begin + warp_index(); token < tokens.end; token += kWarps) {
        if (earlier_rows > 0) transform.turn_to(keys.page(stretch) * kPage + token);
        transform.store(transform.apply(transform.load(key_tile.row(token)), true),
                        key_tile.row(token));
      }
      __syncthreads();
      source.append(key_tile, stretch, false);
    }
    const auto weights =
        softmax.weigh(queries, key_tile.from_row(first_key), bits_per_score(args.op),
                      {tokens.begin - first_key, tokens.end - first_key});
    const Tile<kColumns> value_tile = ring.values();
    source.append(value_tile, stretch, true);
    softmax.add(weights, value_tile.from_row(first_key));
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
  const RowKeys row_keys(args, position, RowKeys::kAllCached);
  const Stretches pages = sequence < 0 ? Stretches{} : row_keys.dealt_to(task.split, args.splits);
  if (pages.begin < pages.end) {
    queries.fill_async<kMmaRows>(args.output + args.output_offset(task.row, task.heads.begin),
                                 args.op.head_size, {0, task.heads.size()}, args.op.head_size);
  }
  for (int page = pages.begin; page < pages.end; page += pages.step) {
    const Range seen = row_keys.tokens(page);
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
  if (args.op.fp8_cache || args.op.keys_are_values)
    launch_append(args, args.op.keys_are_values, stream);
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
