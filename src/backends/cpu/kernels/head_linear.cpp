// The matrices are small beside a layer's others, so they stay in f32 and plain loops suffice.

#include "graph/ops/head_linear.h"

#include <algorithm>

#include "backends/cpu/kernels/row_kernel.h"
#include "formats/vectorize.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kTileTokens = 8;  // Each row of a matrix serves these while it is in the cache.

struct HeadLinear {
  int threads;
  bool transposed;
  int64_t tokens;
  int64_t heads;
  int64_t width;  // Of an input head.
  int64_t depth;
  int64_t outputs;
};

// `x` and `y` are at the first of `tokens` tokens, within one head.
NYBBLE_VECTORIZE void multiply_rows(const HeadLinear& k, const float* matrix, const float* x,
                                    int64_t tokens, float* y) {
  for (int64_t n = 0; n < k.outputs; ++n) {
    for (int64_t token = 0; token < tokens; ++token) {
      const float* from = x + token * k.heads * k.width;
      float sum = 0;
#pragma omp simd simdlen(32) reduction(+ : sum)
      for (int64_t i = 0; i < k.depth; ++i) sum += from[i] * matrix[n * k.depth + i];
      y[token * k.heads * k.outputs + n] = sum;
    }
  }
}

NYBBLE_VECTORIZE void multiply_columns(const HeadLinear& k, const float* matrix, const float* x,
                                       int64_t tokens, float* y) {
  for (int64_t i = 0; i < k.depth; ++i) {
    for (int64_t token = 0; token < tokens; ++token) {
      float* to = y + token * k.heads * k.outputs;
      if (i == 0) std::fill_n(to, k.outputs, 0.0F);
      const float factor = x[token * k.heads * k.width + i];
#pragma omp simd
      for (int64_t n = 0; n < k.outputs; ++n) to[n] += factor * matrix[i * k.outputs + n];
    }
  }
}

}  // namespace

PlanOrRejection plan_head_linear(const Problem& problem) {
  const bool transposed = problem.node.as<HeadLinearOp>().transposed;
  const Weight& matrices = *problem.weights[HeadLinearOp::kMatrices];
  const Shape& x = problem.inputs[HeadLinearOp::kX].shape;
  const int64_t depth = transposed ? matrices.rows : matrices.columns;
  Plan plan{.microseconds = estimate_microseconds(problem, kBaseline, 2.0 * depth)};
  plan.set_parameters(HeadLinear{problem.device.processors, transposed, x[0], x[1], x[2], depth,
                                 problem.outputs[0].columns()});
  return plan;
}

void launch_head_linear(const Plan& plan, const LaunchArgs& args) {
  const auto k = plan.parameters<HeadLinear>();
  const int64_t tiles = ceil_div(k.tokens, kTileTokens);
  parallel_for(k.threads, k.heads * tiles, [&](int64_t task) {
    const int64_t head = task / tiles;
    const int64_t token = task % tiles * kTileTokens;
    const int64_t row = token * k.heads + head;
    (k.transposed ? multiply_columns : multiply_rows)(
        k, weight(args, HeadLinearOp::kMatrices) + head * k.depth * k.outputs,
        input(args, HeadLinearOp::kX) + (row + 1) * k.width - k.depth,
        std::min(kTileTokens, k.tokens - token), output(args) + row * k.outputs);
  });
}

}  // namespace nybble::cpu
