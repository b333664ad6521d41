// The small ops that move or convert values.

#include <algorithm>
#include <cstring>
#include <span>
#include <type_traits>

#include "backends/cpu/kernels/row_kernel.h"
#include "graph/ops/cast.h"
#include "graph/ops/concat.h"
#include "graph/ops/embedding.h"
#include "graph/ops/feed_tokens.h"
#include "graph/ops/take_rows.h"

namespace nybble::cpu {
namespace {

struct Table {
  PanelShape panel;
  int64_t rows;
};

using Cast = RowKernel<CastOp, DType>;  // With the input's type.
using Concat = RowKernel<ConcatOp>;     // Followed by the inputs' widths.
using Embedding = RowKernel<EmbeddingOp, Table>;
using FeedTokens = RowKernel<FeedTokensOp, int64_t>;  // With the count of sampled tokens.
using TakeRows = RowKernel<TakeRowsOp, int64_t>;      // With the input's rows.

}  // namespace

PlanOrRejection plan_cast(const Problem& problem) {
  return Cast::plan(problem, kBaseline, problem.inputs[0].dtype);
}

void launch_cast(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Cast>();
  kernel.for_each_row([&](int64_t /*row*/, int64_t first) {
    const auto convert = [&](auto from, auto to) {
      const void* x = args.inputs[0];
      void* y = args.outputs[0];
      const int64_t end = first + kernel.columns;
#pragma omp simd
      for (int64_t i = first; i < end; ++i) store_number(y, to, i, load_number(x, from, i));
    };
    // Types that are known to the compiler let it vectorise.
    constexpr std::integral_constant<DType, DType::f32> kF32;
    constexpr std::integral_constant<DType, DType::bf16> kBf16;
    if (kernel.extra == kBf16 && kernel.dtype == kF32) return convert(kBf16, kF32);
    if (kernel.extra == kF32 && kernel.dtype == kBf16) return convert(kF32, kBf16);
    convert(kernel.extra, kernel.dtype);
  });
}

PlanOrRejection plan_concat(const Problem& problem) {
  const auto op = problem.node.as<ConcatOp>();
  Problem flat = problem;
  Shape& shape = flat.outputs[0].shape;
  shape = {element_count({shape.begin(), shape.end() - op.inner_axes - 1}), op.columns(shape)};
  Plan plan = Concat::plan(flat, kBaseline);
  for (const Operand& x : problem.inputs) {
    const int64_t width = op.columns(x.shape);
    const auto bytes = std::as_bytes(std::span(&width, 1));
    plan.parameter_bytes.insert(plan.parameter_bytes.end(), bytes.begin(), bytes.end());
  }
  return plan;
}

void launch_concat(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Concat>();
  kernel.for_each_row([&](int64_t row, int64_t first) {
    float* y = output(args) + first;
    for (int i = 0; i < std::ssize(args.inputs); ++i) {
      int64_t width = 0;
      std::memcpy(&width, &plan.parameter_bytes[sizeof kernel + i * sizeof width], sizeof width);
      y = std::copy_n(input(args, i) + row * width, width, y);
    }
  });
}

PlanOrRejection plan_embedding(const Problem& problem) {
  if (problem.outputs[0].dtype != DType::f32) return Rejection{"writes only f32"};
  const Weight& table = *problem.weights[EmbeddingOp::kTable];
  return Embedding::plan(problem, kBaseline,
                         {PanelShape(table.encoding, table.columns), table.rows},
                         {.weights = {{EmbeddingOp::kTable, &panel_layout()}}});
}

void launch_embedding(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<Embedding>();
  const Table& table = kernel.extra;
  kernel.for_each_row([&](int64_t row, int64_t first) {
    const int64_t id = int64_t{input<int32_t>(args, EmbeddingOp::kIds)[row]} - kernel.op.first_id;
    if (id < 0 || id >= table.rows) {
      std::fill_n(output(args) + first, kernel.columns, 0.0F);
      return;
    }
    const auto* panels = weight<std::byte>(args, EmbeddingOp::kTable);
    unpack_row(table.panel, panels + id / kPanelRows * table.panel.bytes, id % kPanelRows,
               output(args) + first);
  });
}

PlanOrRejection plan_feed_tokens(const Problem& problem) {
  return FeedTokens::plan(problem, kBaseline, problem.inputs[FeedTokensOp::kSampled].count());
}

void launch_feed_tokens(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<FeedTokens>();
  for (int64_t i = 0; i < kernel.columns; ++i) {
    const int32_t id = input<int32_t>(args, FeedTokensOp::kIds)[i];
    const int64_t slot = -int64_t{id} - 1;
    output<int32_t>(args)[i] =
        slot >= 0 && slot < kernel.extra ? input<int32_t>(args, FeedTokensOp::kSampled)[slot] : id;
  }
}

PlanOrRejection plan_take_rows(const Problem& problem) {
  return TakeRows::plan(problem, kBaseline, problem.inputs[TakeRowsOp::kX].rows());
}

void launch_take_rows(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<TakeRows>();
  kernel.for_each_row([&](int64_t row, int64_t first) {
    const int64_t taken = input<int32_t>(args, TakeRowsOp::kRows)[row];
    if (taken < 0 || taken >= kernel.extra) {
      std::fill_n(output(args) + first, kernel.columns, 0.0F);
    } else {
      std::copy_n(input(args, TakeRowsOp::kX) + taken * kernel.columns, kernel.columns,
                  output(args) + first);
    }
  });
}

}  // namespace nybble::cpu
