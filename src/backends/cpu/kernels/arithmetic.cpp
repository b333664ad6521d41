// The small ops that compute.

#include <algorithm>

#include "backends/cpu/kernels/rotation.h"
#include "backends/cpu/kernels/row_kernel.h"
#include "core/activation.h"
#include "formats/quantize.h"
#include "graph/ops/activate.h"
#include "graph/ops/binary.h"
#include "graph/ops/quantize.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/sigmoid_gate.h"

namespace nybble::cpu {
namespace {

void combine(BinaryOp::Kind kind, const float* a, const float* b, int64_t count, float* y) {
  if (kind == BinaryOp::Kind::add) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = a[i] + b[i];
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = a[i] * b[i];
  }
}

void centre(const float* x, int64_t count, float* y) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += x[i];
  const float mean = sum / static_cast<float>(count);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) y[i] = x[i] - mean;
}

struct RopeExtra {
  Rotation rotation;
  int64_t heads;
  Scratch<float> turns;
};

using Activate = RowKernel<ActivateOp>;
using Binary = RowKernel<BinaryOp, int64_t>;             // With the count of b.
using Quantize = RowKernel<QuantizeOp, Scratch<float>>;  // With a row for each thread.
using RmsNorm = RowKernel<RmsNormOp>;
using Rope = RowKernel<RopeOp, RopeExtra>;

struct Gate {
  DType dtype;
  bool whole_row;
};
using SigmoidGate = RowKernel<SigmoidGateOp, Gate>;

}  // namespace

Plan plan_activate(const Problem& problem, const InstructionSet& set) {
  return Activate::plan(problem, set);
}

void launch_activate(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Activate>();
  kernel.for_each_row([&](int64_t /*row*/, int64_t first) {
    kernel.cores.routines->activate(kernel.op.activation, input(args, ActivateOp::kX) + first,
                                    offset_or_null(input(args, ActivateOp::kUp), first),
                                    kernel.columns, output(args) + first);
  });
}

PlanOrRejection plan_binary(const Problem& problem) {
  const Weight* constant = problem.weights[BinaryOp::kConstant];
  return Binary::plan(problem, kBaseline,
                      constant == nullptr
                          ? problem.inputs[BinaryOp::kB].count()
                          : constant->matrices * constant->rows * constant->columns);
}

void launch_binary(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Binary>();
  const float* constant = weight(args, BinaryOp::kConstant);
  const float* b = constant == nullptr ? input(args, BinaryOp::kB) : constant;
  const int64_t b_count = kernel.extra;
  kernel.for_each_row([&](int64_t /*row*/, int64_t first) {
    for (int64_t i = first, end = first + kernel.columns; i < end;) {
      const int64_t run = std::min(end - i, b_count - i % b_count);
      combine(kernel.op.kind, input(args, BinaryOp::kA) + i, b + i % b_count, run,
              output(args) + i);
      i += run;
    }
  });
}

PlanOrRejection plan_quantize(const Problem& problem) {
  const Operand& y = problem.outputs[0];
  Plan plan;
  const int64_t tasks = std::min<int64_t>(problem.device.processors, y.rows());
  const auto rows = reserve<float>(plan, tasks * y.columns());
  return Quantize::plan(problem, kBaseline, rows, plan);
}

void launch_quantize(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Quantize>();
  const int64_t tasks = std::min<int64_t>(kernel.cores.threads, kernel.rows);
  parallel_for(kernel.cores.threads, tasks, [&](int64_t task) {
    const std::span values(kernel.extra.in(args) + task * kernel.columns, kernel.columns);
    for (int64_t row = kernel.rows * task / tasks; row < kernel.rows * (task + 1) / tasks; ++row) {
      const int64_t first = row * kernel.columns;
      for (int64_t i = 0; i < kernel.columns; ++i) {
        values[i] = load_float(args.inputs[0], kernel.dtype, first + i);
      }
      fake_quantize_row(kernel.op.format, values, kernel.op.amax);
      for (int64_t i = 0; i < kernel.columns; ++i) {
        store_float(args.outputs[0], kernel.dtype, first + i, values[i]);
      }
    }
  });
}

Plan plan_rms_norm(const Problem& problem, const InstructionSet& set) {
  return RmsNorm::plan(problem, set);
}

void launch_rms_norm(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<RmsNorm>();
  kernel.for_each_row([&](int64_t row, int64_t first) {
    const float* x = input(args, RmsNormOp::kX) + first;
    float* y = output(args, RmsNormOp::kNormed) + first;
    if (const float* residual = input(args, RmsNormOp::kResidual)) {
      float* sum = output(args, RmsNormOp::kSum) + first;
      if (const float* scale = weight(args, RmsNormOp::kScale)) {
        combine(BinaryOp::Kind::multiply, x, scale, kernel.columns, sum);
        x = sum;
      }
      combine(BinaryOp::Kind::add, x, residual + first, kernel.columns, sum);
      if (const float* extra = input(args, RmsNormOp::kExtra)) {
        const float* gate = input(args, RmsNormOp::kExtraGate);
        const float share = gate == nullptr ? 1 : times_sigmoid(1, gate[row]);
#pragma omp simd
        for (int64_t i = 0; i < kernel.columns; ++i) sum[i] += share * extra[first + i];
      }
      x = sum;
    }
    if (kernel.op.centred) {
      centre(x, kernel.columns, y);
      x = y;
    }
    kernel.cores.routines->rms_norm(x, weight(args, RmsNormOp::kGain), kernel.op.epsilon,
                                    kernel.columns, y);
    if (const float* bias = weight(args, RmsNormOp::kBias)) {
      combine(BinaryOp::Kind::add, y, bias, kernel.columns, y);
    }
  });
}

PlanOrRejection plan_rope(const Problem& problem) {
  const Shape& shape = problem.outputs[0].shape;
  const Rotation rotation(problem.node.as<RopeOp>(), problem.weights[RopeOp::kFrequencies]);
  Plan plan;
  const auto turns = reserve<float>(plan, shape[0] * rotation.turn_floats());
  return Rope::plan(problem, kBaseline, {rotation, shape[1], turns}, plan);
}

void launch_rope(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Rope>();
  const Rotation& rotation = kernel.extra.rotation;
  const int64_t width = kernel.extra.heads * kernel.columns;
  for_each_row(kernel.cores.threads, kernel.rows / kernel.extra.heads, width, [&](int64_t token) {
    float* turns = kernel.extra.turns.in(args) + token * rotation.turn_floats();
    rotation.find_turns(input<int32_t>(args, RopeOp::kPositions)[token],
                        weight(args, RopeOp::kFrequencies), turns);
    float* y = output(args) + token * width;
    std::copy_n(input(args, RopeOp::kX) + token * width, width, y);
    for (int64_t i = 0; i < width; i += kernel.columns) rotation.rotate(turns, y + i);
  });
}

PlanOrRejection plan_sigmoid_gate(const Problem& problem) {
  const Operand& gate = problem.inputs[SigmoidGateOp::kGate];
  return SigmoidGate::plan(problem, kBaseline, {gate.dtype, gate.columns() == 1});
}

void launch_sigmoid_gate(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<SigmoidGate>();
  const int64_t run = kernel.extra.whole_row ? kernel.columns : 1;
  kernel.for_each_row([&](int64_t /*row*/, int64_t first) {
    for (int64_t gate = first / run; gate * run < first + kernel.columns; ++gate) {
      const float share =
          times_sigmoid(1, load_float(args.inputs[SigmoidGateOp::kGate], kernel.extra.dtype, gate));
      for (int64_t i = gate * run; i < (gate + 1) * run; ++i) {
        output(args)[i] = input(args, SigmoidGateOp::kX)[i] * share;
      }
    }
  });
}

}  // namespace nybble::cpu
