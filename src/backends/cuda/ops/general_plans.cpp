// The registry entries of the general ops.

#include <algorithm>
#include <vector>

#include "backends/cuda/families.h"
#include "backends/cuda/ops/general_sizes.h"
#include "backends/cuda/planning.h"
#include "core/error.h"
#include "graph/ops/matmul.h"
#include "graph/ops/reduce.h"
#include "graph/ops/strided.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kMostIndex = int64_t{1} << 30;

Plan plan_walk(const Problem& problem, const Walk& walk, const ElementwiseOp& op = {}) {
  const int64_t columns = walk.sizes[walk.rank - 1];
  WalkSizes sizes{
      .map = map_over(problem, columns == 0 ? 0 : problem.outputs[0].count() / columns, columns),
      .walk = walk,
      .output_dtype = problem.outputs[0].dtype,
      .op = op};
  std::ranges::transform(problem.inputs, sizes.dtypes.begin(), &Operand::dtype);
  return make_plan(streaming_microseconds(problem),
                   text("{} axes, {} blocks", walk.rank, sizes.map.blocks), sizes);
}

PlanOrRejection plan_strided(const Problem& problem) {
  return plan_walk(problem,
                   problem.node.as<StridedOp>().walk(problem.sizes, problem.inputs[0].count()));
}

PlanOrRejection plan_elementwise(const Problem& problem) {
  std::vector<Shape> shapes(problem.inputs.size());
  std::ranges::transform(problem.inputs, shapes.begin(), &Operand::shape);
  return plan_walk(problem, broadcast_walk(problem.outputs[0].shape, shapes),
                   problem.node.as<ElementwiseOp>());
}

PlanOrRejection plan_reduce(const Problem& problem) {
  const Operand& x = problem.inputs[0];
  const int64_t rows = problem.outputs[0].rows();
  if (std::max(rows, x.columns()) > kMostIndex) {
    return Rejection{text("takes at most {} rows and columns", kMostIndex)};
  }
  return make_plan(streaming_microseconds(problem), "a warp for each row",
                   ReduceSizes{rows, static_cast<int>(x.columns()), x.dtype,
                               problem.node.as<ReduceOp>().reduction});
}

PlanOrRejection plan_matmul(const Problem& problem) {
  for (const int input : {MatmulOp::kA, MatmulOp::kB}) {
    if (auto rejection = reject_unless_bf16(problem, input)) return *rejection;
  }
  const Shape& shape = problem.outputs[0].shape;
  const int64_t rows = shape[shape.size() - 2];
  const int64_t depth = problem.inputs[MatmulOp::kA].columns();
  const MatmulSizes sizes{element_count({shape.begin(), shape.end() - 2}), static_cast<int>(rows),
                          static_cast<int>(shape.back()), static_cast<int>(depth)};
  if (std::max({rows, shape.back(), depth}) > kMostIndex || sizes.squares() > kMostIndex) {
    return Rejection{text("takes at most {} rows, columns and tiles", kMostIndex)};
  }
  return make_plan(streaming_microseconds(problem),
                   text("{} tiles of {} rows and columns", sizes.squares(), MatmulSizes::kSide),
                   sizes);
}

}  // namespace

std::vector<KernelEntry> general_kernels() {
  return {{"cuda.elementwise", ElementwiseOp::kName, plan_elementwise},
          {"cuda.matmul", MatmulOp::kName, plan_matmul},
          {"cuda.reduce", ReduceOp::kName, plan_reduce},
          {"cuda.strided", StridedOp::kName, plan_strided}};
}

}  // namespace nybble::cuda
