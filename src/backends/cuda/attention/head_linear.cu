// A block multiplies a tile of tokens by a tile of one head's matrix, in f32. A lane takes one
// output, and a warp a few tokens.

#include "backends/cuda/attention/arguments.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kTile = HeadLinearSizes::kTile;
constexpr int kTileDepth = 128;
constexpr int kWarpTokens = 4;
constexpr int kBlockThreads = kTile / kWarpTokens * kWarpThreads;
static_assert(kTile == kWarpThreads);

__global__ __launch_bounds__(kBlockThreads) void head_linear_kernel(HeadLinearSizes sizes,
                                                                    const Bf16* x,
                                                                    const float* matrices,
                                                                    Bf16* y) {
  __shared__ float weights[kTileDepth][kTile + 1];  // The padding lets either axis be the lanes'.
  __shared__ __align__(16) float inputs[kTile][kTileDepth];
  const int first_token = blockIdx.x * kTile;
  const int first_output = blockIdx.y * kTile;
  const int head = blockIdx.z;
  const float* matrix = matrices + int64_t{head} * sizes.depth * sizes.outputs;
  const auto row_of = [&](int token) { return int64_t{first_token + token} * sizes.heads + head; };
  let_next_kernel_start();
  wait_for_previous_kernel();

  float sums[kWarpTokens] = {};
  for (int first = 0; first < sizes.depth; first += kTileDepth) {
#pragma unroll
    for (int step = 0; step < kTile * kTileDepth / kBlockThreads; ++step) {
      const int i = step * kBlockThreads + threadIdx.x;
      const int n = sizes.transposed ? i % kTile : i / kTileDepth;
      const int k = sizes.transposed ? i / kTile : i % kTileDepth;
      const int index = sizes.transposed ? (first + k) * sizes.outputs + first_output + n
                                         : (first_output + n) * sizes.depth + first + k;
      weights[k][n] =
          first + k < sizes.depth && first_output + n < sizes.outputs ? matrix[index] : 0;

      const int token = i / kTileDepth;
      const int column = sizes.width - sizes.depth + first + i % kTileDepth;
      inputs[token][i % kTileDepth] = first_token + token < sizes.tokens && column < sizes.width
                                          ? decode_bf16(x[row_of(token) * sizes.width + column])
                                          : 0;
    }
    __syncthreads();
    if (first_token + warp_index() * kWarpTokens < sizes.tokens) {
#pragma unroll 4
      for (int k = 0; k < kTileDepth; k += 4) {
        const auto weight = [&](int i) { return weights[k + i][lane_index()]; };
#pragma unroll
        for (int i = 0; i < kWarpTokens; ++i) {
          const auto in = *reinterpret_cast<float4*>(&inputs[warp_index() * kWarpTokens + i][k]);
          sums[i] += in.x * weight(0) + in.y * weight(1) + in.z * weight(2) + in.w * weight(3);
        }
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const int token = warp_index() * kWarpTokens + i;
    const int n = first_output + lane_index();
    if (first_token + token < sizes.tokens && n < sizes.outputs) {
      y[row_of(token) * sizes.outputs + n] = encode_bf16(sums[i]);
    }
  }
}

void launch_head_linear(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<HeadLinearSizes>();
  launch(head_linear_kernel,
         {.grid = dim3(ceil_div(sizes.tokens, kTile), ceil_div(sizes.outputs, kTile), sizes.heads),
          .threads = kBlockThreads},
         args.stream, sizes, static_cast<const Bf16*>(args.inputs[0]),
         static_cast<const float*>(args.weights[0]), static_cast<Bf16*>(args.outputs[0]));
}

}  // namespace
}  // namespace attention

std::vector<NamedLaunch> head_linear_launches() {
  return {{"cuda.head_linear", attention::launch_head_linear}};
}

}  // namespace nybble::cuda
