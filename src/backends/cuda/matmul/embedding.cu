// Looks up rows of a packed table. Four lanes decode a chunk's share of one row.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "graph/ops/embedding.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 128;

template <class Decoder>
__global__ __launch_bounds__(kThreads) void embedding_kernel(EmbeddingPlan plan, Decoder decoder,
                                                             const std::byte* table, const int* ids,
                                                             uint16_t* out) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int id = max(ids[blockIdx.x], -1) - plan.first_id;
  const bool known = id >= 0 && id < plan.rows;
  const int row = known ? id % kPanelRows : 0;
  const std::byte* panel = table + int64_t{known ? id / kPanelRows : 0} * plan.table.panel_bytes;
  const float factor = reinterpret_cast<const float*>(panel + plan.table.factors_offset())[row];
  const int lane = row % 8 * 4 + threadIdx.x % 4;
  out += int64_t{blockIdx.x} * plan.columns;

  for (int chunk = threadIdx.x / 4; chunk < plan.table.chunks; chunk += kThreads / 4) {
    const auto loaded = decoder.load(panel + chunk * decoder.chunk_bytes(), lane);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      Fragment a;
      decoder.decode(loaded, step, a);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = chunk * kChunkSlots + fragment_slot(lane, step, i / 2) + i % 2;
        if (fragment_row(lane, i / 2) != row || column >= plan.columns) continue;
        out[column] = encode_bf16(known ? pair_half(a[i / 2], i % 2) * factor : 0);
      }
    }
  }
}

}  // namespace

void look_up_rows(const Plan& plan, const LaunchArgs& args) {
  const auto lookup = plan.parameters<EmbeddingPlan>();
  with_decoder(lookup.table.encoding, Mma::bf16, [&]<class Decoder>(Decoder decoder) {
    if constexpr (Decoder::kMma == Mma::bf16) {
      launch(embedding_kernel<Decoder>, {dim3(lookup.ids), kThreads}, args.stream, lookup, decoder,
             static_cast<const std::byte*>(args.weights[EmbeddingOp::kTable]),
             static_cast<const int*>(args.inputs[EmbeddingOp::kIds]),
             static_cast<uint16_t*>(args.outputs[0]));
    }
  });
}

}  // namespace nybble::cuda
