// The ops that take arrays of any shape.

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include "backends/cpu/kernels/row_kernel.h"
#include "graph/ops/elementwise.h"
#include "graph/ops/reduce.h"
#include "graph/ops/strided.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kRun = 1024;

// The parameters of a kernel that follows a walk.
template <class Extra>
struct WalkKernel {
  Cores cores;
  int64_t count;
  Walk walk;
  Extra extra;

  static Plan plan(const Problem& problem, const InstructionSet& set, const Walk& walk,
                   Extra extra) {
    Plan plan{.microseconds = estimate_microseconds(problem, set)};
    plan.set_parameters(
        WalkKernel{cores_of(problem, set), problem.outputs[0].count(), walk, extra});
    return plan;
  }

  int64_t last_stride(int operand) const { return walk.strides[operand][walk.rank - 1]; }

  // Calls body(first, count) for runs of at most kRun elements of the result, along the last axis.
  template <class Body>
  void for_each_run(const Body& body) const {
    const int64_t width = walk.sizes[walk.rank - 1];
    const int64_t runs = ceil_div(width, kRun);
    for_each_row(cores.threads, count / width * runs, std::min(width, kRun), [&](int64_t run) {
      const int64_t column = run % runs * kRun;
      body(run / runs * width + column, std::min(kRun, width - column));
    });
  }
};

using Elementwise = WalkKernel<ElementwiseOp>;
using Reduce = RowKernel<ReduceOp, int64_t>;  // With the input's width.
using Strided = WalkKernel<DType>;

template <class Word>
void copy_runs(const Strided& kernel, const LaunchArgs& args) {
  const int64_t stride = kernel.last_stride(0);
  kernel.for_each_run([&](int64_t first, int64_t count) {
    const Word* x = input<Word>(args, 0) + kernel.walk.source(0, first);
    Word* y = output<Word>(args) + first;
    if (stride == 1) {
      std::copy_n(x, count, y);
    } else {
      for (int64_t i = 0; i < count; ++i) y[i] = x[i * stride];
    }
  });
}

using Operands = std::array<const float*, Walk::kMostOperands>;

// One loop for each function, so that the compiler can vectorise it.
template <Function kFunction = Function::abs>
void apply_to_run(Function function, const Operands& x, int64_t count, float* y) {
  if constexpr (kFunction != Function::where) {
    constexpr auto kNext = static_cast<Function>(static_cast<int>(kFunction) + 1);
    if (function != kFunction) return apply_to_run<kNext>(function, x, count, y);
  }
  const float* a = x[0];
  const float* b = x[1];
  const float* c = x[2];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = apply(kFunction, a[i], b[i], c[i]);
}

// The functions that come from one exponential. Says whether this is one of them.
bool apply_exponential(const Routines& routines, Function function, const float* x, int64_t count,
                       float* y) {
  if (function == Function::sigmoid) {
    routines.exponentiate(x, 0, -1, count, y);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = 1 / (1 + y[i]);
  } else if (function == Function::tanh) {
    routines.exponentiate(x, 0, 0.5F, count, y);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = 1 - 2 / (1 + y[i]);
    // Near 0 that difference cancels, and the series is within 4e-7.
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const float square = x[i] * x[i];
      const float series =
          x[i] * (1 + square * (-1.0F / 3 + square * (2.0F / 15 - square * (17.0F / 315))));
      const uint32_t is_small = square < 0.0625F ? ~0U : 0;
      y[i] = float_from_bits((bits_of(series) & is_small) | (bits_of(y[i]) & ~is_small));
    }
  }
  return function == Function::sigmoid || function == Function::tanh;
}

void reduce_row(const Routines& routines, Reduction reduction, std::span<const float> x, float* y) {
  const auto count = std::ssize(x);
  double sum = 0;
  switch (reduction) {
    case Reduction::sum:
    case Reduction::mean:
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < count; ++i) sum += x[i];
      *y = static_cast<float>(reduction == Reduction::sum ? sum : sum / count);
      break;
    case Reduction::max:
      *y = routines.largest(x.data(), count);
      break;
    case Reduction::argmax:
      *y = static_cast<float>(index_of_largest(x));
      break;
    case Reduction::softmax: {
      const float largest = routines.largest(x.data(), count);
      const float share = 1 / routines.exponentiate_and_sum(x.data(), largest, count, y);
      for (float& weight : std::span(y, x.size())) weight *= share;
      break;
    }
    case Reduction::cumulative_sum:
      for (const float value : x) *y++ = static_cast<float>(sum += value);
  }
}

}  // namespace

Plan plan_elementwise(const Problem& problem, const InstructionSet& set) {
  std::array<Shape, Walk::kMostOperands> shapes;
  std::ranges::transform(problem.inputs, shapes.begin(), &Operand::shape);
  return Elementwise::plan(problem, set, broadcast_walk(problem.outputs[0].shape, shapes),
                           problem.node.as<ElementwiseOp>());
}

void launch_elementwise(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Elementwise>();
  const ElementwiseOp& op = kernel.extra;
  kernel.for_each_run([&](int64_t first, int64_t count) {
    std::array<std::array<float, kRun>, Walk::kMostOperands> repeated;
    Operands x{};
    for (int i = 0; i < Walk::kMostOperands; ++i) {
      x[i] = i < operand_count(op.function)
                 ? offset_or_null(input(args, i), kernel.walk.source(i, first))
                 : x[0];
      if (i >= operand_count(op.function) || kernel.last_stride(i) != 0) continue;
      std::fill_n(repeated[i].data(), count, x[i] != nullptr ? *x[i] : op.number(i));
      x[i] = repeated[i].data();
    }
    float* y = output(args) + first;
    if (!apply_exponential(*kernel.cores.routines, op.function, x[0], count, y)) {
      apply_to_run(op.function, x, count, y);
    }
  });
}

Plan plan_reduce(const Problem& problem, const InstructionSet& set) {
  return Reduce::plan(problem, set, problem.inputs[0].columns());
}

void launch_reduce(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Reduce>();
  const int64_t width = kernel.extra;
  for_each_row(kernel.cores.threads, kernel.rows, width, [&](int64_t row) {
    reduce_row(*kernel.cores.routines, kernel.op.reduction,
               std::span(input(args, 0) + row * width, width), output(args) + row * kernel.columns);
  });
}

PlanOrRejection plan_strided(const Problem& problem) {
  const Operand& x = problem.inputs[0];
  return Strided::plan(problem, kBaseline,
                       problem.node.as<StridedOp>().walk(problem.sizes, x.count()), x.dtype);
}

void launch_strided(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Strided>();
  (kernel.extra == DType::f32 ? copy_runs<float> : copy_runs<uint16_t>)(kernel, args);
}

}  // namespace nybble::cpu
