#include <algorithm>
#include <limits>

#include "backends/cuda/families.h"
#include "backends/cuda/latent/sizes.h"
#include "backends/cuda/planning.h"
#include "core/error.h"
#include "core/numeric.h"
#include "graph/ops/head_linear.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kFewRows = 512;  // Tokens times heads.
constexpr int64_t kMostGridSide = 65535;

PlanOrRejection plan_latent_heads(const Problem& problem) {
  using Sizes = LatentHeadsSizes;
  for (const int input : {LatentHeadsOp::kQueries, LatentHeadsOp::kKeys}) {
    if (auto rejection = reject_unless_bf16(problem, input)) return *rejection;
  }
  const auto op = problem.node.as<LatentHeadsOp>();
  const Operand& keys = problem.inputs[LatentHeadsOp::kKeys];
  if (keys.rows() > std::numeric_limits<int>::max())
    return Rejection{"too many tokens for one grid"};
  // As few tokens a block as keep all blocks resident together.
  const int64_t tiles = std::max(
      1, 2 * problem.device.processors / (op.heads * ceil_div(op.latent, Sizes::kThreads)));
  const auto block_tokens = static_cast<int>(
      std::clamp<int64_t>(round_up(ceil_div(keys.rows(), tiles), Sizes::kTokensAtOnce),
                          Sizes::kTokensAtOnce, Sizes::kMostBlockTokens));
  return make_plan(streaming_microseconds(problem), text("{} tokens a block", block_tokens),
                   Sizes{op, keys.rows(), keys.columns(), block_tokens});
}

PlanOrRejection plan_few_head_linear(const Problem& problem) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const Weight& matrices = *problem.weights[HeadLinearOp::kMatrices];
  const Shape& x = problem.inputs[HeadLinearOp::kX].shape;
  if (problem.node.as<HeadLinearOp>().transposed || x[0] * x[1] > kFewRows ||
      std::max(matrices.rows, x[2]) > kMostGridSide ||
      matrices.columns > FewHeadLinearSizes::kMostDepth) {
    return Rejection{text("takes at most {} heads of all tokens, by untransposed rows of up to {}",
                          kFewRows, FewHeadLinearSizes::kMostDepth)};
  }
  // Its weights are read while the kernel before it runs.
  return make_plan(
      streaming_microseconds(problem) - kLaunchMicroseconds / 2, "a warp for each output",
      FewHeadLinearSizes{static_cast<int>(x[0]), static_cast<int>(x[1]), static_cast<int>(x[2]),
                         static_cast<int>(matrices.columns), static_cast<int>(matrices.rows)});
}

}  // namespace

std::vector<KernelEntry> latent_kernels() {
  return {{kLatentHeads, LatentHeadsOp::kName, plan_latent_heads},
          {kFewHeadLinear, HeadLinearOp::kName, plan_few_head_linear}};
}

}  // namespace nybble::cuda
