// Linear layers and experts, as chains of the steps in kernels.cuh.

#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "graph/ops/linear.h"
#include "graph/ops/moe.h"

namespace nybble::cuda {
namespace {

template <class T>
T* in_workspace(const LaunchArgs& args, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(args.workspace) + offset);
}

__global__ void pad_rows_kernel(const uint16_t* x, int columns, uint16_t* padded) {
  const int padded_columns = round_up(columns, kRowAlignment);
  const int64_t row = blockIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int i = threadIdx.x; i < padded_columns; i += blockDim.x) {
    padded[row * padded_columns + i] = i < columns ? x[row * columns + i] : 0;
  }
}

// The product with x, without its output. Pads x first if its rows are not aligned.
template <class Op>
ProductArgs prepare_first_product(const MatmulPlan& plan, const LaunchArgs& args) {
  ProductArgs first{.product = plan.first,
                    .panels = static_cast<const std::byte*>(args.weights[Op::kUp]),
                    .bias = static_cast<const float*>(args.weights[Op::kUpBias]),
                    .gate_bias = static_cast<const float*>(args.weights[Op::kGateBias]),
                    .x = static_cast<const uint16_t*>(args.inputs[Op::kX])};
  if (first.x_columns() != plan.first.columns) {
    auto* padded = in_workspace<uint16_t>(args, plan.workspace.padded_x);
    launch(pad_rows_kernel, {plan.tokens, 256}, args.stream, first.x, plan.first.columns, padded);
    first.x = padded;
  }
  return first;
}

template <void multiply(const ProductArgs&, int, Stream)>
void launch_linear(const Plan& chosen, const LaunchArgs& args) {
  const auto plan = chosen.parameters<MatmulPlan>();
  ProductArgs product = prepare_first_product<LinearOp>(plan, args);
  product.out = args.outputs[0];
  product.out_dtype = plan.output_dtype;
  product.out_columns = plan.first.features;
  multiply(product, plan.tokens, args.stream);
}

template <bool kTiled>
void launch_moe(const Plan& chosen, const LaunchArgs& args) {
  const auto plan = chosen.parameters<MatmulPlan>();
  const MatmulWorkspace& workspace = plan.workspace;
  auto* hidden = in_workspace<uint16_t>(args, workspace.hidden);
  auto* expert_outputs = in_workspace<uint16_t>(args, workspace.expert_outputs);
  const Router router{static_cast<const float*>(args.inputs[MoeOp::kRouterLogits]),
                      in_workspace<float>(args, workspace.pair_weights), plan.experts, plan.top_k,
                      plan.routing};

  ProductArgs first = prepare_first_product<MoeOp>(plan, args);
  first.out = hidden;
  first.out_columns = round_up(plan.first.features, kRowAlignment);
  const ProductArgs second{.product = plan.second,
                           .panels = static_cast<const std::byte*>(args.weights[MoeOp::kDown]),
                           .bias = static_cast<const float*>(args.weights[MoeOp::kDownBias]),
                           .x = hidden,
                           .out = expert_outputs,
                           .out_columns = round_up(plan.second.features, kRowAlignment)};
  SortedPairs sorted;
  if (kTiled) {
    sorted = {static_cast<int*>(args.counters), in_workspace<int>(args, workspace.pair_experts),
              in_workspace<int>(args, workspace.pair_rows),
              in_workspace<int>(args, workspace.row_tokens),
              in_workspace<TokenTile>(args, workspace.tiles)};
    route_and_sort(router, plan.tokens, plan.first.block_tokens, sorted, args.stream);
    tiled_experts(first, sorted.tiles, sorted.row_tokens, args.stream);
    tiled_experts(second, sorted.tiles, nullptr, args.stream);
  } else {
    stream_experts(first, second, plan.tokens, router, args.stream);
  }
  combine_experts(router, sorted, expert_outputs, plan.tokens, plan.second.features,
                  static_cast<uint16_t*>(args.outputs[0]), args.stream);
}

}  // namespace

std::vector<NamedLaunch> matmul_launches() {
  return {{kLinearStream, launch_linear<stream_linear>},
          {kLinearTiled, launch_linear<tiled_linear>},
          {kMoeStream, launch_moe<false>},
          {kMoeTiled, launch_moe<true>},
          {kEmbedding, look_up_rows}};
}

}  // namespace nybble::cuda
