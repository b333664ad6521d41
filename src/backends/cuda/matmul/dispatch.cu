// Before and after the experts' products: sorting the pairs by expert, and summing their outputs.
//
// Integer atomics decide the order of an expert's tokens, which no result depends on.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/kernels.cuh"

namespace nybble::cuda {
namespace {

constexpr int kRouteWarps = 4;
constexpr int kSortThreads = 256;
constexpr int kCombineThreads = 128;

__global__ __launch_bounds__(kRouteWarps* kWarpThreads,
                             1) void route_kernel(const __grid_constant__ Router router, int tokens,
                                                  SortedPairs sorted) {
  __shared__ int chosen[kRouteWarps][kMaxTopK];
  const int warp = threadIdx.x / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  const int token = blockIdx.x * kRouteWarps + warp;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= tokens) return;

  const TokenRouter route(router, token);
  route.choose<kMaxExperts>(chosen[warp]);
  const bool used = lane < router.op.top_k;
  const int place = used && router.holds(chosen[warp][lane])
                        ? atomicAdd(sorted.counters + chosen[warp][lane] * kCounterStride, 1)
                        : 0;
  const float share = route.share(chosen[warp]);
  if (used) {
    const int pair = token * router.op.top_k + lane;
    router.pair_shares[pair] = share;
    sorted.pair_experts[pair] = chosen[warp][lane];
    sorted.pair_rows[pair] = place;
  }
}

// The sums of `own` over the threads before this one.
NYBBLE_DEVICE int2 sum_before(int2 own) {
  __shared__ int2 warp_totals[kSortThreads / kWarpThreads];
  const int warp = threadIdx.x / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  int2 sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const int2 other = {__shfl_up_sync(kAllLanes, sum.x, distance),
                        __shfl_up_sync(kAllLanes, sum.y, distance)};
    if (lane >= distance) sum = {sum.x + other.x, sum.y + other.y};
  }
  if (lane == kWarpThreads - 1) warp_totals[warp] = sum;
  __syncthreads();
  for (int i = 0; i < warp; ++i) sum = {sum.x + warp_totals[i].x, sum.y + warp_totals[i].y};
  return {sum.x - own.x, sum.y - own.y};
}

// Every block finds where each expert's rows start. The last lists the tiles; the others turn their
// pairs' places within an expert into rows.
__global__ __launch_bounds__(kSortThreads) void sort_kernel(Router router, int pairs,
                                                            int tile_tokens,
                                                            const float* token_scales,
                                                            SortedPairs sorted) {
  const int experts = router.experts;
  __shared__ int first_rows[kMaxExperts];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int pair = blockIdx.x * kSortThreads + threadIdx.x;
  const int expert = pair < pairs ? sorted.pair_experts[pair] : 0;
  const int place = pair < pairs ? sorted.pair_rows[pair] : 0;

  const int run = ceil_div(experts, kSortThreads);
  const int begin = min(static_cast<int>(threadIdx.x) * run, experts);
  const int end = min(begin + run, experts);
  int2 own = {0, 0};  // Rows and tiles.
  for (int e = begin; e < end; ++e) {
    first_rows[e] = sorted.counters[e * kCounterStride];
    own = {own.x + first_rows[e], own.y + ceil_div(first_rows[e], tile_tokens)};
  }
  int2 next = sum_before(own);
  const bool lists_tiles = blockIdx.x == gridDim.x - 1;
  for (int e = begin; e < end; ++e) {
    const int rows = first_rows[e];
    for (int i = 0; lists_tiles && i * tile_tokens < rows; ++i) {
      sorted.tiles[1 + next.y++] =
          token_tile(e - router.op.first_expert, next.x, rows, tile_tokens, i);
    }
    first_rows[e] = next.x;
    next.x += rows;
  }
  if (lists_tiles && threadIdx.x == kSortThreads - 1) sorted.tiles[0] = {.count = next.y};
  __syncthreads();

  if (pair >= pairs || !router.holds(expert)) return;
  const int row = first_rows[expert] + place;
  const int token = pair / router.op.top_k;
  sorted.pair_rows[pair] = row;
  sorted.row_tokens[row] = token;
  if (sorted.row_gains == nullptr) return;
  sorted.row_gains[row] = (router.op.weigh_inputs ? router.pair_shares[pair] : 1) *
                          (token_scales != nullptr ? token_scales[token] : 1);
}

// A thread sums 2 * kWords columns of one token. Lane r finds the row and the share of rank r.
template <int kWords, bool kSorted>
__global__ __launch_bounds__(kCombineThreads, 8) void combine_kernel(Router router,
                                                                     SortedPairs sorted,
                                                                     const uint16_t* expert_outputs,
                                                                     int columns, uint16_t* out) {
  constexpr int kInFlight = 8;
  const int token = blockIdx.x;
  const int top_k = router.op.top_k;
  const int pair = token * top_k + min(lane_index(), top_k - 1);
  const int column = (blockIdx.y * kCombineThreads + threadIdx.x) * 2 * kWords;
  const uint32_t row_columns = aligned_bf16_columns(columns);
  const uint16_t* own_columns = expert_outputs + (column < columns ? column : 0);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int own_row = kSorted ? sorted.pair_rows[pair] : 0;
  const float own_share = router.pair_shares[pair];

  float sums[2 * kWords] = {};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kInFlight) {
    uint32_t words[kInFlight][kWords] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t row =
          kSorted ? __shfl_sync(kAllLanes, own_row, first + i) : token * top_k + first + i;
      const uint16_t* from = own_columns + uint64_t{row} * row_columns;
      if (first + i < top_k) load_words<kWords>(reinterpret_cast<const std::byte*>(from), words[i]);
    }
    __syncwarp();  // Keeps the compiler from using one load before it has issued the next.
    const bool weighed = router.op.weigh_inputs && __float_as_uint(own_share) != kShareElsewhere;
    const float own_factor = weighed ? 1 : own_share;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float share = __shfl_sync(kAllLanes, own_factor, first + i);
      if (__float_as_uint(share) == kShareElsewhere) continue;
#pragma unroll
      for (int j = 0; j < 2 * kWords; ++j) sums[j] += share * pair_half(words[i][j / 2], j % 2);
    }
  }

  uint16_t* to = out + int64_t{token} * columns + column;
  if (column < columns && columns % (2 * kWords) == 0) {
    Words<kWords> packed;
#pragma unroll
    for (int i = 0; i < kWords; ++i) packed.at[i] = pack_bf16(sums[2 * i], sums[2 * i + 1]);
    *reinterpret_cast<Words<kWords>*>(to) = packed;
  } else {
#pragma unroll
    for (int j = 0; j < 2 * kWords; ++j) {
      if (column + j < columns) to[j] = encode_bf16(sums[j]);
    }
  }
  if (kSorted && token == 0 && blockIdx.y == 0) {
#pragma unroll 1
    for (int e = threadIdx.x; e < router.experts; e += kCombineThreads) {
      sorted.counters[e * kCounterStride] = 0;
    }
  }
}

}  // namespace

void route_and_sort(const Router& router, int tokens, int tile_tokens, const float* token_scales,
                    const SortedPairs& sorted, Stream stream) {
  const int pairs = tokens * router.op.top_k;
  launch(route_kernel, {ceil_div(tokens, kRouteWarps), kRouteWarps * kWarpThreads}, stream, router,
         tokens, sorted);
  launch(sort_kernel, {ceil_div(pairs, kSortThreads) + 1, kSortThreads}, stream, router, pairs,
         tile_tokens, token_scales, sorted);
}

void combine_experts(const Router& router, const SortedPairs& sorted,
                     const uint16_t* expert_outputs, int tokens, int columns, uint16_t* out,
                     Stream stream) {
  // A few tokens want the shortest chain of instructions, and many the widest loads.
  const bool many = sorted.pair_rows != nullptr;
  const int blocks = ceil_div(columns, kCombineThreads * (many ? 8 : 2));
  launch(many ? combine_kernel<4, true> : combine_kernel<1, false>,
         {dim3(tokens, blocks), kCombineThreads}, stream, router, sorted, expert_outputs, columns,
         out);
}

}  // namespace nybble::cuda
