#include "backends/cpu/kernels/collectives.h"

#include <algorithm>

#include "backends/cpu/kernels/row_kernel.h"
#include "graph/ops/collectives.h"
#include "runtime/communicator.h"

namespace nybble::cpu {
namespace {

using AllGather = RowKernel<AllGatherOp, Scratch<float>>;  // With room for each rank's part.
using AllReduce = RowKernel<AllReduceOp>;

}  // namespace

PlanOrRejection plan_all_gather(const Problem& problem) {
  const auto op = problem.node.as<AllGatherOp>();
  Plan plan;
  const auto parts = reserve<float>(plan, op.ranks * problem.inputs[0].rows() * op.width(0));
  return AllGather::plan(problem, kBaseline, parts, plan);
}

void launch_all_gather(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<AllGather>();
  const AllGatherOp& op = kernel.op;
  const int64_t part = kernel.rows * op.width(0);
  float* parts = kernel.extra.in(args);
  if (args.communicator == nullptr) std::fill_n(parts, op.ranks * part, 0.0F);
  std::copy_n(input(args, 0), kernel.rows * op.width(op.rank), parts + op.rank * part);
  if (args.communicator != nullptr) {
    args.communicator->gather(parts, part * size_of(DType::f32), args.stream);
  }
  kernel.for_each_row([&](int64_t row, int64_t first) {
    for (int64_t rank = 0; rank < op.ranks; ++rank) {
      std::copy_n(parts + rank * part + row * op.width(rank), op.width(rank),
                  output(args) + first + op.start(rank));
    }
  });
}

PlanOrRejection plan_all_reduce(const Problem& problem) {
  return AllReduce::plan(problem, kBaseline);
}

void launch_all_reduce(const Plan& plan, const LaunchArgs& args) {
  const auto kernel = plan.parameters<AllReduce>();
  const int64_t count = kernel.rows * kernel.columns;
  if (args.communicator == nullptr) {
    std::copy_n(input(args, 0), count, output(args));
  } else {
    args.communicator->sum(input(args, 0), output(args), count, DType::f32, args.stream);
  }
}

}  // namespace nybble::cpu
