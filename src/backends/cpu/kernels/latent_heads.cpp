#include "backends/cpu/kernels/latent_heads.h"

#include <algorithm>

#include "backends/cpu/kernels/row_kernel.h"
#include "formats/vectorize.h"
#include "graph/ops/definitions.h"
#include "graph/ops/latent_heads.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kTileTokens = 8;  // Each row of a matrix serves these while it is in the cache.

using LatentHeads = RowKernel<LatentHeadsOp, int64_t>;  // With the width of the keys.

NYBBLE_VECTORIZE void make_queries(const LatentHeadsOp& op, const LaunchArgs& args, int64_t head,
                                   int64_t first_token, int64_t end_token) {
  const float* x = input(args, LatentHeadsOp::kQueries);
  for (int64_t token = first_token; token < end_token; ++token) {
    float* y = output(args) + op.output_at(token, head);
    std::fill_n(std::copy_n(x + op.rotated_at(token, head), op.rotated, y), op.latent, 0.0F);
  }
  const int64_t latent = op.latent;
  for (int64_t i = 0; i < op.plain; ++i) {
    const float* row = weight(args, LatentHeadsOp::kMatrices) + (head * op.plain + i) * latent;
    for (int64_t token = first_token; token < end_token; ++token) {
      float* y = output(args) + op.output_at(token, head) + op.rotated;
      const float factor = x[op.plain_at(token, head) + i];
#pragma omp simd
      for (int64_t n = 0; n < latent; ++n) y[n] += factor * row[n];
    }
  }
}

}  // namespace

PlanOrRejection plan_latent_heads(const Problem& problem) {
  return LatentHeads::plan(problem, kBaseline, problem.inputs[LatentHeadsOp::kKeys].columns());
}

void launch_latent_heads(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<LatentHeads>();
  const LatentHeadsOp& op = kernel.op;
  const int64_t tiles = ceil_div(kernel.rows, kTileTokens);
  parallel_for(kernel.cores.threads, (op.heads + 1) * tiles, [&](int64_t task) {
    const int64_t head = task / tiles;
    const int64_t first = task % tiles * kTileTokens;
    const int64_t end = std::min(first + kTileTokens, kernel.rows);
    if (head < op.heads) return make_queries(op, args, head, first, end);
    for (int64_t token = first; token < end; ++token) {
      float* y = std::copy_n(input(args, LatentHeadsOp::kKeys) + token * kernel.extra,
                             op.head_size(), output(args) + op.output_at(token, head));
      normalize_row({y - op.latent, y}, weight(args, LatentHeadsOp::kGain), op.epsilon);
    }
  });
}

}  // namespace nybble::cpu
