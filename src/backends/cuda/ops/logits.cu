// What comes before and after sampling: adjusting the logits, and scoring tokens.

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/sizes.h"
#include "backends/cuda/warp.cuh"
#include "graph/ops/adjust_logits.h"
#include "graph/ops/logprobs.h"

namespace nybble::cuda {
namespace {

// Orders by logit, then by earliness.
using Rank = unsigned long long;

NYBBLE_DEVICE Rank rank_of(float logit, int token) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);  // The sum turns -0 into +0.
  return Rank{bits >> 31 != 0 ? ~bits : bits | 0x80000000} << 32 | ~static_cast<uint32_t>(token);
}
NYBBLE_DEVICE float logit_of(Rank rank) {
  const auto bits = static_cast<uint32_t>(rank >> 32);
  return __uint_as_float(bits >> 31 != 0 ? bits & 0x7FFFFFFF : ~bits);
}
NYBBLE_DEVICE int token_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

// A block owns a run of a row's tokens, and picks its own from the row's edits.
__global__ __launch_bounds__(LogitSizes::kThreads, 1) void adjust_kernel(AdjustArrays arrays) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const AdjustSettings settings = arrays.settings[row];
  const int begin = blockIdx.y * LogitSizes::kAdjustedTokens;
  const int end = min(begin + LogitSizes::kAdjustedTokens, static_cast<int>(arrays.vocabulary));
  for (int token = begin + threadIdx.x; token < end; token += LogitSizes::kThreads) {
    arrays.write(row, settings, {.token = token});
  }
  __syncthreads();
  for (int i = threadIdx.x; i < settings.edits; i += LogitSizes::kThreads) {
    const LogitEdit edit = arrays.edits[settings.first_edit + i];
    if (edit.token >= begin && edit.token < end) arrays.write(row, settings, edit);
  }
}

void launch_adjust(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<LogitSizes>();
  const int runs = (sizes.vocabulary - 1) / LogitSizes::kAdjustedTokens + 1;
  launch(adjust_kernel, {.grid = dim3(sizes.rows, runs), .threads = LogitSizes::kThreads},
         args.stream, AdjustArrays::of(sizes.vocabulary, args));
}

// Every thread of the block gets the result.
template <class T, class Combine>
NYBBLE_DEVICE T reduce_block(T x, Combine combine) {
  static_assert(LogitSizes::kThreads == kWarpThreads * kWarpThreads);
  __shared__ T of_warp[kWarpThreads];
  x = reduce_lanes(x, kWarpThreads, combine);
  __syncthreads();
  if (lane_index() == 0) of_warp[warp_index()] = x;
  __syncthreads();
  return reduce_lanes(of_warp[lane_index()], kWarpThreads, combine);
}

// The best rank under `limit` among every `stride`th token from `first` on; 0 if there is none.
// NaN counts as +infinity.
NYBBLE_DEVICE Rank best_below(Rank limit, const float* logits, int first, int stride, int end) {
  Rank best = 0;
#pragma unroll 8
  for (int token = first; token < end; token += stride) {
    const Rank rank = rank_of(fminf(logits[token], INFINITY), token);
    if (rank < limit) best = max(best, rank);
  }
  return best;
}

// A block takes a row. Each thread knows the best of its tokens that has not been listed; when that
// one is, its warp finds the next.
__global__ __launch_bounds__(LogitSizes::kThreads) void logprobs_kernel(
    int vocabulary, const float* logits, const int32_t* tokens, const int32_t* counts,
    float* values, int32_t* ranked) {
  constexpr int kThreads = LogitSizes::kThreads;
  let_next_kernel_start();
  wait_for_previous_kernel();
  logits += int64_t{blockIdx.x} * vocabulary;
  values += blockIdx.x * LogprobsOp::kColumns;
  ranked += blockIdx.x * LogprobsOp::kColumns;
  const int token = tokens[blockIdx.x];
  const int count = min(min(counts[blockIdx.x], vocabulary), LogprobsOp::kMostTokens);
  // Thread i writes column i, here and below.
  if (threadIdx.x < LogprobsOp::kColumns) values[threadIdx.x] = 0, ranked[threadIdx.x] = -1;
  if (count < 0 || token < 0 || token >= vocabulary) return;

  Rank own = best_below(~Rank{0}, logits, threadIdx.x, kThreads, vocabulary);
  const float largest = logit_of(reduce_block(own, Largest{}));
  if (!isfinite(largest)) return;
  const float chosen = logits[token];
  float total = 0;
  int larger = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < vocabulary; i += kThreads) {
    total += expf(logits[i] - largest);
    larger += logits[i] > chosen ? 1 : 0;
  }
  const float log_total = logf(reduce_block(total, Sum{}));
  larger = reduce_block(larger, Sum{});
  if (threadIdx.x == 0) values[0] = chosen - largest - log_total, ranked[0] = 1 + larger;

  for (int column = 1; column <= count; ++column) {
    const Rank best = reduce_block(own, Largest{});
    if (threadIdx.x == column) {
      values[column] = logit_of(best) - largest - log_total;
      ranked[column] = token_of(best);
    }
    const int owner = token_of(best) % kThreads;
    if (warp_index() != owner / kWarpThreads) continue;
    const Rank next = reduce_lanes(best_below(best, logits, owner + lane_index() * kThreads,
                                              kWarpThreads * kThreads, vocabulary),
                                   kWarpThreads, Largest{});
    if (threadIdx.x == owner) own = next;
  }
}

void launch_logprobs(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<LogitSizes>();
  launch(logprobs_kernel, {.grid = dim3(sizes.rows), .threads = LogitSizes::kThreads}, args.stream,
         sizes.vocabulary, static_cast<const float*>(args.inputs[LogprobsOp::kLogits]),
         static_cast<const int32_t*>(args.inputs[LogprobsOp::kTokens]),
         static_cast<const int32_t*>(args.inputs[LogprobsOp::kCounts]),
         static_cast<float*>(args.outputs[0]), static_cast<int32_t*>(args.outputs[1]));
}

}  // namespace

std::vector<NamedLaunch> logits_launches() {
  return {{"cuda.adjust_logits", launch_adjust}, {"cuda.logprobs", launch_logprobs}};
}

}  // namespace nybble::cuda
