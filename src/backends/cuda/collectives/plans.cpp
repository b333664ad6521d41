#include <algorithm>

#include "backends/cuda/collectives/sizes.h"
#include "backends/cuda/families.h"
#include "backends/cuda/planning.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kBlocksPerProcessor = 8;

// The estimate leaves out the link between the cards, of which a Device says nothing.
Plan plan_collective(const Problem& problem, const AllGatherOp& gather) {
  const Operand& y = problem.outputs[0];
  const int64_t blocks = std::clamp<int64_t>(ceil_div(y.count(), CollectiveSizes::kThreads), 1,
                                             kBlocksPerProcessor * problem.device.processors);
  return make_plan(streaming_microseconds(problem), "NCCL",
                   CollectiveSizes{y.rows(), y.columns(), static_cast<int>(blocks), gather});
}

PlanOrRejection plan_all_gather(const Problem& problem) {
  const auto op = problem.node.as<AllGatherOp>();
  Plan plan = plan_collective(problem, op);
  plan.workspace_bytes = op.ranks * problem.inputs[0].rows() * op.width(0) * size_of(DType::f32);
  return plan;
}

PlanOrRejection plan_all_reduce(const Problem& problem) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  return plan_collective(problem, {});
}

}  // namespace

std::vector<KernelEntry> collective_kernels() {
  return {{kAllGather, AllGatherOp::kName, plan_all_gather},
          {kAllReduce, AllReduceOp::kName, plan_all_reduce}};
}

}  // namespace nybble::cuda
