#include <algorithm>

#include "backends/cuda/families.h"
#include "backends/cuda/planning.h"
#include "backends/cuda/recurrent/sizes.h"
#include "core/error.h"

namespace nybble::cuda {
namespace recurrent {
namespace {

constexpr int64_t kMostRows = int64_t{1} << 24;
constexpr int64_t kMostSequences = 65535;  // A grid's second axis.
constexpr double kStepMicroseconds = 2;
constexpr double kChunkMicroseconds = 0.5;
constexpr double kPreparingMicroseconds = 4;

std::variant<Sizes, Rejection> sizes_of(const Problem& problem) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const auto op = problem.node.as<RecurrentOp>();
  if (op.key_size % 4 != 0 || op.key_size > kKeys || op.value_size % 2 != 0) {
    return Rejection{
        text("takes key sizes that are multiples of 4 up to {} and even value sizes, not {} and {}",
             kKeys, op.key_size, op.value_size)};
  }
  const Shape& x = problem.inputs[RecurrentOp::kX].shape;
  const int64_t sequences = problem.inputs[RecurrentOp::kSpans].shape[0];
  if (x[0] > kMostRows || sequences > kMostSequences) {
    return Rejection{text("takes at most {} rows of {} sequences", kMostRows, kMostSequences)};
  }
  return Sizes{.op = op,
               .rows = static_cast<int>(x[0]),
               .width = static_cast<int>(x[1]),
               .sequences = static_cast<int>(sequences)};
}

// Spans are known only on the device. This is the longest if no sequence is empty.
int longest_span(const Sizes& sizes) { return std::max(1, sizes.rows - sizes.sequences + 1); }

double moving_microseconds(const Problem& problem, const Sizes& sizes) {
  const int64_t bytes =
      std::min(sizes.rows, sizes.sequences) * sizes.op.slot_count() * size_of(DType::f32);
  return streaming_microseconds(problem) +
         2e6 * static_cast<double>(bytes) / problem.device.bytes_per_second;
}

PlanOrRejection plan_step(const Problem& problem) {
  auto outcome = sizes_of(problem);
  if (const auto* rejection = std::get_if<Rejection>(&outcome)) return *rejection;
  auto& sizes = std::get<Sizes>(outcome);
  if (problem.device.architecture < 90) return Rejection{"needs clusters, which come with sm_90"};
  if (sizes.sequences == 0) return Rejection{"takes at least one sequence"};
  const int processors = problem.device.processors;
  const bool few =
      int64_t{sizes.sequences} * sizes.op.values() <= int64_t{processors} * kWideValues;
  sizes.cluster_blocks = 1;
  while (sizes.block_values() > (few ? kNarrowValues : kWideValues) &&
         sizes.cluster_blocks < kMostClusterBlocks) {
    sizes.cluster_blocks *= 2;
  }
  if (sizes.block_values() > kWideValues) {
    return Rejection{text("takes at most {} values in a group of heads, not {}",
                          kMostClusterBlocks * kWideValues, sizes.group_values())};
  }
  // All blocks should be resident together, and clusters cannot use quite every place.
  const int room = processors * kStepBlocksPerProcessor * 7 / 8;
  sizes.sequences_at_once =
      std::clamp(room / (sizes.op.groups * sizes.cluster_blocks), 1, sizes.sequences);
  return make_plan(moving_microseconds(problem, sizes) + kStepMicroseconds * longest_span(sizes),
                   text("{} x {} clusters of {} blocks, {} values a block", sizes.sequences_at_once,
                        sizes.op.groups, sizes.cluster_blocks, sizes.block_values()),
                   sizes);
}

PlanOrRejection plan_chunked(const Problem& problem) {
  const auto outcome = sizes_of(problem);
  if (const auto* rejection = std::get_if<Rejection>(&outcome)) return *rejection;
  const auto& sizes = std::get<Sizes>(outcome);
  Plan plan = make_plan(
      moving_microseconds(problem, sizes) + 2 * streaming_microseconds(problem) +
          kPreparingMicroseconds + kChunkMicroseconds * ceil_div(longest_span(sizes), kChunkRows),
      text("chunks of {} rows, {} blocks a sequence", kChunkRows, sizes.op.heads * sizes.slices()),
      sizes);
  plan.workspace_bytes = sizes.group_bytes() + sizes.head_bytes() + sizes.slice_bytes();
  return plan;
}

}  // namespace
}  // namespace recurrent

std::vector<KernelEntry> recurrent_kernels() {
  return {{"cuda.recurrent.step", RecurrentOp::kName, recurrent::plan_step},
          {"cuda.recurrent.chunked", RecurrentOp::kName, recurrent::plan_chunked}};
}

}  // namespace nybble::cuda
