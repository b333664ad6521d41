// Linear layers and experts, as chains of the steps in kernels.cuh.

#include "backends/cuda/families.h"
#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/ops/rowwise.h"
#include "graph/ops/linear.h"
#include "graph/ops/rms_norm.h"

namespace nybble::cuda {
namespace {

template <class T>
T* in_workspace(const LaunchArgs& args, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(args.workspace) + offset);
}

// Makes bf16 rows the product's input, converting them first if the plan says so.
void feed(ProductArgs& product, const void* x, int rows, int stride, const ConvertedInput& input,
          const LaunchArgs& args) {
  product.x = static_cast<const std::byte*>(x);
  if (!input.needed) return;
  auto* converted = in_workspace<std::byte>(args, input.rows);
  auto* scales = in_workspace<float>(args, input.scales);
  const bool scaled = product.product.block_scaled();
  (scaled ? encode_records : convert_rows)(product.product, x, rows, stride, converted, scales,
                                           args.stream);
  product.x = converted;
  if (scaled || product.product.x_type != Mma::bf16) product.x_scales = scales;
}

// The product with x, still without its output.
template <class Op>
ProductArgs feed_first_product(const MatmulPlan& plan, const LaunchArgs& args) {
  ProductArgs first{.product = plan.first,
                    .panels = static_cast<const std::byte*>(args.weights[Op::kUp]),
                    .bias = static_cast<const float*>(args.weights[Op::kUpBias]),
                    .gate_bias = static_cast<const float*>(args.weights[Op::kGateBias])};
  feed(first, args.inputs[Op::kX], plan.tokens, plan.first.columns, plan.workspace.x, args);
  return first;
}

InputNorm input_norm(const MatmulPlan& plan, const LaunchArgs& norm) {
  const void* residual = norm.inputs[RmsNormOp::kResidual];
  return {.gain = static_cast<const float*>(norm.weights[RmsNormOp::kGain]),
          .residual = residual,
          .extra = norm.inputs[RmsNormOp::kExtra],
          .extra_gate = static_cast<const float*>(norm.inputs[RmsNormOp::kExtraGate]),
          .normed = norm.outputs[RmsNormOp::kNormed],
          .sum = residual == nullptr ? nullptr : norm.outputs[RmsNormOp::kSum],
          .epsilon = plan.norm_epsilon,
          .share = 1.0F / static_cast<float>(plan.first.columns)};
}

template <bool kTiled>
void launch_linear(const Plan& chosen, const LaunchArgs& args) {
  const auto plan = chosen.parameters<MatmulPlan>();
  ProductArgs product = feed_first_product<LinearOp>(plan, args);
  product.out =
      plan.rounds_apart() ? in_workspace<void>(args, plan.workspace.unrounded) : args.outputs[0];
  product.out_dtype = plan.output_dtype;
  product.out_columns = plan.first.features;
  if (args.absorbed != nullptr) {
    product.x = static_cast<const std::byte*>(args.absorbed->inputs[RmsNormOp::kX]);
    stream_linear(product, plan.tokens, input_norm(plan, *args.absorbed), args.stream);
  } else if (!kTiled) {
    stream_linear(product, plan.tokens, {}, args.stream);
  } else if (plan.first.blocks == 0) {
    multiply_by_library(product, plan.tokens, in_workspace<std::byte>(args, plan.workspace.library),
                        args.stream);
  } else if (plan.first.splits == 1) {
    multiply_tiles(product, {.tokens = plan.tokens}, args.stream);
  } else {
    auto* sums = in_workspace<float4>(args, plan.workspace.split_sums);
    multiply_tiles(product, {.tokens = plan.tokens, .split_sums = sums}, args.stream);
    finish_splits(product, plan.tokens, sums, args.stream);
  }
  if (plan.rounds_apart())
    fake_quantize_rows(plan.rounding, product.out, args.outputs[0], args.stream);
}

SortedPairs sorted_pairs(const MatmulWorkspace& workspace, const LaunchArgs& args, bool has_gains) {
  return {static_cast<int*>(args.counters),
          in_workspace<int>(args, workspace.pair_experts),
          in_workspace<int>(args, workspace.pair_rows),
          in_workspace<int>(args, workspace.row_tokens),
          has_gains ? in_workspace<float>(args, workspace.row_gains) : nullptr,
          in_workspace<TokenTile>(args, workspace.tiles)};
}

template <bool kTiled>
void launch_moe(const Plan& chosen, const LaunchArgs& args) {
  const auto plan = chosen.parameters<MatmulPlan>();
  const MatmulWorkspace& workspace = plan.workspace;
  auto* expert_outputs = in_workspace<uint16_t>(args, workspace.expert_outputs);
  const Router router{plan.moe,
                      plan.experts,
                      plan.first.matrices,
                      static_cast<const float*>(args.inputs[MoeOp::kRouterLogits]),
                      static_cast<const float*>(args.weights[MoeOp::kChoiceBias]),
                      in_workspace<float>(args, workspace.pair_shares)};

  ProductArgs first = feed_first_product<MoeOp>(plan, args);
  first.out = in_workspace<uint16_t>(args, workspace.hidden);
  first.out_columns = aligned_bf16_columns(plan.first.features);
  SortedPairs sorted;
  if (kTiled) {
    sorted = sorted_pairs(workspace, args, plan.moe.weigh_inputs || first.x_scales != nullptr);
    route_and_sort(router, plan.tokens, plan.first.block_tokens, first.x_scales, sorted,
                   args.stream);
    first.x_scales = sorted.row_gains;
    multiply_tiles(first,
                   {.tiles = sorted.tiles,
                    .x_rows = sorted.row_tokens,
                    .counts_arrivals = plan.tile_arrivals > 0},
                   args.stream);
  } else {
    stream_first_product(first, plan.tokens, router, args.stream);
  }
  if (plan.rounds_apart()) fake_quantize_rows(plan.rounding, first.out, first.out, args.stream);

  ProductArgs second{.product = plan.second,
                     .panels = static_cast<const std::byte*>(args.weights[MoeOp::kDown]),
                     .bias = static_cast<const float*>(args.weights[MoeOp::kDownBias]),
                     .out = expert_outputs,
                     .out_columns = aligned_bf16_columns(plan.second.features)};
  feed(second, first.out, plan.tokens * plan.moe.top_k, first.out_columns, workspace.hidden_x,
       args);
  if (kTiled) {
    multiply_tiles(second, {.tiles = sorted.tiles, .awaited_arrivals = plan.tile_arrivals},
                   args.stream);
  } else {
    stream_second_product(second, plan.tokens, router, args.stream);
  }
  combine_experts(router, sorted, expert_outputs, plan.tokens, plan.second.features,
                  static_cast<uint16_t*>(args.outputs[0]), args.stream);
}

}  // namespace

std::vector<NamedLaunch> matmul_launches() {
  return {{kLinearStream, launch_linear<false>}, {kLinearTiled, launch_linear<true>},
          {kMoeStream, launch_moe<false>},       {kMoeTiled, launch_moe<true>},
          {kMoeOverlapped, launch_moe<true>},    {kLinearPortable, launch_linear<true>},
          {kMoePortable, launch_moe<true>},      {kMoePortableOverlapped, launch_moe<true>},
          {kLinearScaled, launch_linear<true>},  {kMoeScaled, launch_moe<true>},
          {kLinearLibrary, launch_linear<true>}, {kEmbedding, look_up_rows}};
}

}  // namespace nybble::cuda
