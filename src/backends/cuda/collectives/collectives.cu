// The communicator moves the data between cards. These kernels only put it in place.

#include "backends/cuda/collectives/sizes.h"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ptx.cuh"
#include "runtime/communicator.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = CollectiveSizes::kThreads;

template <class Word>
__global__ __launch_bounds__(kThreads) void copy_kernel(const Word* from, Word* to, int64_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) to[i] = from[i];
}

template <class Word>
void copy(const void* from, Word* to, int64_t count, int blocks, Stream stream) {
  launch(copy_kernel<Word>, {blocks, kThreads}, stream, static_cast<const Word*>(from), to, count);
}

// blockIdx.y is the rank whose part the block places.
__global__ __launch_bounds__(kThreads) void place_kernel(CollectiveSizes sizes, const float* parts,
                                                         bool alone, float* joined) {
  let_next_kernel_start();
  const AllGatherOp& op = sizes.gather;
  const int64_t width = op.width(blockIdx.y);
  const bool absent = alone && static_cast<int>(blockIdx.y) != op.rank;
  parts += blockIdx.y * sizes.rows * op.width(0);
  joined += op.start(blockIdx.y);
  wait_for_previous_kernel();
  for (int64_t i = grid_thread(); i < sizes.rows * width; i += grid_threads()) {
    const int64_t row = i / width;
    joined[i + row * (op.columns - width)] = absent ? 0 : parts[i];
  }
}

void launch_all_gather(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<CollectiveSizes>();
  const AllGatherOp& op = sizes.gather;
  const int64_t part = sizes.rows * op.width(0);
  const int blocks = ceil_div(sizes.blocks, op.ranks);
  auto* parts = static_cast<float*>(args.workspace);
  copy(args.inputs[0], parts + op.rank * part, sizes.rows * op.width(op.rank), blocks, args.stream);
  if (args.communicator != nullptr) {
    args.communicator->gather(parts, part * size_of(DType::f32), args.stream);
  }
  launch(place_kernel, {dim3(blocks, op.ranks), kThreads}, args.stream, sizes, parts,
         args.communicator == nullptr, static_cast<float*>(args.outputs[0]));
}

void launch_all_reduce(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<CollectiveSizes>();
  const int64_t count = sizes.rows * sizes.columns;
  if (args.communicator == nullptr) {
    copy(args.inputs[0], static_cast<uint16_t*>(args.outputs[0]), count, sizes.blocks, args.stream);
  } else {
    args.communicator->sum(args.inputs[0], args.outputs[0], count, DType::bf16, args.stream);
  }
}

}  // namespace

std::vector<NamedLaunch> collective_launches() {
  return {{kAllGather, launch_all_gather}, {kAllReduce, launch_all_reduce}};
}

}  // namespace nybble::cuda
