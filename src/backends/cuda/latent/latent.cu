// The products on both sides of latent attention. Each thread holds its weights in registers, and
// loads them while the kernel before still runs.

#include "backends/cuda/families.h"
#include "backends/cuda/latent/sizes.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/warp.cuh"
#include "core/numeric.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = LatentHeadsSizes::kThreads;
constexpr int kAtOnce = LatentHeadsSizes::kTokensAtOnce;
constexpr int kMostPlain = LatentHeadsOp::kMostPlain;
static_assert(kThreads == kMostPlain, "a thread stages one column");

// One warp copies a key and normalises its latent vector.
NYBBLE_DEVICE void make_key(const LatentHeadsOp& op, const uint16_t* key, const float* gain,
                            uint16_t* y) {
  float squares = 0;
#pragma unroll 16
  for (int i = lane_index(); i < op.latent; i += kWarpThreads) {
    const float x = decode_bf16(key[op.rotated + i]);
    squares += x * x;
  }
  const float factor = rsqrtf(reduce_lanes(squares, kWarpThreads, Sum{}) / op.latent + op.epsilon);
  // The blocks of one token divide the writing among them.
  const int first = blockIdx.y * kThreads + lane_index();
  float values[kThreads / kWarpThreads];
#pragma unroll
  for (int i = 0; i < kThreads / kWarpThreads; ++i) {
    const int n = first + i * kWarpThreads;
    values[i] = n < op.latent ? decode_bf16(key[op.rotated + n]) * factor * gain[n] : 0;
  }
#pragma unroll
  for (int i = 0; i < kThreads / kWarpThreads; ++i) {
    const int n = first + i * kWarpThreads;
    if (n < op.latent) y[op.rotated + n] = encode_bf16(values[i]);
  }
}

// The grid is [tiles of tokens, runs of outputs, heads and the key].
__global__ __launch_bounds__(kThreads) void latent_heads_kernel(LatentHeadsSizes sizes,
                                                                const uint16_t* queries,
                                                                const uint16_t* keys,
                                                                const float* matrices,
                                                                const float* gain, uint16_t* y) {
  __shared__ __align__(16) float staged[LatentHeadsSizes::kMostBlockTokens][kMostPlain];
  let_next_kernel_start();
  const LatentHeadsOp& op = sizes.op;
  const int head = blockIdx.z;
  const bool is_key = head == op.heads;
  const int n = blockIdx.y * kThreads + threadIdx.x;
  const int64_t first = int64_t{blockIdx.x} * sizes.block_tokens;
  const auto tokens = static_cast<int>(min(int64_t{sizes.block_tokens}, sizes.tokens - first));

  float weights[kMostPlain];
  const float* column = matrices + int64_t{head} * op.plain * op.latent + n;
  const int depth = is_key || n >= op.latent ? 0 : op.plain;
#pragma unroll
  for (int k = 0; k < kMostPlain; ++k) weights[k] = k < depth ? column[k * op.latent] : 0;
  wait_for_previous_kernel();

  if (!is_key) {
#pragma unroll 4
    for (int token = 0; token < round_up(tokens, kAtOnce); ++token) {
      const bool inside = token < tokens && static_cast<int>(threadIdx.x) < op.plain;
      staged[token][threadIdx.x] =
          inside ? decode_bf16(queries[op.plain_at(first + token, head) + threadIdx.x]) : 0;
    }
  }
  // The blocks of one head divide its rotated parts among them.
  for (int i = n; i < tokens * op.rotated; i += gridDim.y * kThreads) {
    const int64_t token = first + i / op.rotated;
    const uint16_t* from =
        is_key ? keys + token * sizes.key_columns : queries + op.rotated_at(token, head);
    y[op.output_at(token, head) + i % op.rotated] = from[i % op.rotated];
  }
  if (is_key) {
    for (int token = warp_index(); token < tokens; token += kThreads / kWarpThreads) {
      make_key(op, keys + (first + token) * sizes.key_columns, gain,
               y + op.output_at(first + token, head));
    }
    return;
  }
  __syncthreads();

#pragma unroll 1
  for (int token = 0; token < tokens; token += kAtOnce) {
    float sums[kAtOnce] = {};
#pragma unroll
    for (int k = 0; k < kMostPlain; k += 4) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto x = *reinterpret_cast<const float4*>(&staged[token + i][k]);
        sums[i] = fmaf(x.x, weights[k], sums[i]);
        sums[i] = fmaf(x.y, weights[k + 1], sums[i]);
        sums[i] = fmaf(x.z, weights[k + 2], sums[i]);
        sums[i] = fmaf(x.w, weights[k + 3], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (token + i >= tokens || n >= op.latent) continue;
      y[op.output_at(first + token + i, head) + op.rotated + n] = encode_bf16(sums[i]);
    }
  }
}

// The grid is [tiles of tokens, runs of outputs, heads].
__global__ __launch_bounds__(FewHeadLinearSizes::kWarps* kWarpThreads) void few_head_linear_kernel(
    FewHeadLinearSizes sizes, const uint16_t* x, const float* matrices, uint16_t* y) {
  constexpr int kLaneDepth = FewHeadLinearSizes::kMostDepth / kWarpThreads;
  let_next_kernel_start();
  const int head = blockIdx.z;
  const int n = blockIdx.y * FewHeadLinearSizes::kWarps + warp_index();
  const int left = n < sizes.outputs ? sizes.depth - lane_index() : 0;
  const float* row = matrices + (int64_t{head} * sizes.outputs + n) * sizes.depth + lane_index();
  float weights[kLaneDepth];
#pragma unroll
  for (int i = 0; i < kLaneDepth; ++i) {
    weights[i] = i * kWarpThreads < left ? row[i * kWarpThreads] : 0;
  }
  wait_for_previous_kernel();

  const int first = blockIdx.x * FewHeadLinearSizes::kBlockTokens;
  const int end = min(first + FewHeadLinearSizes::kBlockTokens, sizes.tokens);
  float own = 0;  // Lane t keeps the sum of the block's token t.
#pragma unroll 2
  for (int token = first; token < end; ++token) {
    const uint16_t* from =
        x + (token * sizes.heads + head + 1) * sizes.width - sizes.depth + lane_index();
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneDepth; ++i) {
      sum =
          fmaf(decode_bf16(i * kWarpThreads < left ? from[i * kWarpThreads] : 0), weights[i], sum);
    }
    sum = reduce_lanes(sum, kWarpThreads, Sum{});
    if (token == first + lane_index()) own = sum;
  }
  const int token = first + lane_index();
  if (token < end && n < sizes.outputs) {
    y[(token * sizes.heads + head) * sizes.outputs + n] = encode_bf16(own);
  }
}

void launch_latent_heads(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<LatentHeadsSizes>();
  const dim3 grid(ceil_div(sizes.tokens, sizes.block_tokens), ceil_div(sizes.op.latent, kThreads),
                  sizes.op.heads + 1);
  launch(latent_heads_kernel, {grid, kThreads}, args.stream, sizes,
         static_cast<const uint16_t*>(args.inputs[LatentHeadsOp::kQueries]),
         static_cast<const uint16_t*>(args.inputs[LatentHeadsOp::kKeys]),
         static_cast<const float*>(args.weights[LatentHeadsOp::kMatrices]),
         static_cast<const float*>(args.weights[LatentHeadsOp::kGain]),
         static_cast<uint16_t*>(args.outputs[0]));
}

void launch_few_head_linear(const Plan& plan, const LaunchArgs& args) {
  using Sizes = FewHeadLinearSizes;
  const auto sizes = plan.parameters<Sizes>();
  const dim3 grid(ceil_div(sizes.tokens, Sizes::kBlockTokens),
                  ceil_div(sizes.outputs, Sizes::kWarps), sizes.heads);
  launch(few_head_linear_kernel, {grid, Sizes::kWarps * kWarpThreads}, args.stream, sizes,
         static_cast<const uint16_t*>(args.inputs[0]), static_cast<const float*>(args.weights[0]),
         static_cast<uint16_t*>(args.outputs[0]));
}

}  // namespace

std::vector<NamedLaunch> latent_launches() {
  return {{kLatentHeads, launch_latent_heads}, {kFewHeadLinear, launch_few_head_linear}};
}

}  // namespace nybble::cuda
