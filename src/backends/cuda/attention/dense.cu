// Attention without a cache. If there are rotary tables, one launch first puts the turned queries
// and keys in the workspace.

#include "backends/cuda/attention/query_tile.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kTurnedHeads = 8;  // By one thread, which reads the tables once for all of them.

struct DenseArguments : DenseSizes {
  const Bf16* queries;
  const Bf16* keys;
  const Bf16* values;
  const float* cos;
  const float* sin;
  Bf16* turned;

  DenseArguments(const Plan& plan, const LaunchArgs& args)
      : DenseSizes(plan.parameters<DenseSizes>()),
        queries(static_cast<const Bf16*>(args.inputs[DenseAttentionOp::kQueries]) +
                op.query_column),
        keys(static_cast<const Bf16*>(args.inputs[DenseAttentionOp::kKeys]) + op.key_column),
        values(static_cast<const Bf16*>(args.inputs[DenseAttentionOp::kValues]) + op.value_column),
        cos(static_cast<const float*>(args.inputs[DenseAttentionOp::kCos])),
        sin(static_cast<const float*>(args.inputs[DenseAttentionOp::kSin])),
        turned(static_cast<Bf16*>(args.workspace)) {
    tiled.bounds = static_cast<const int32_t*>(args.inputs[DenseAttentionOp::kBounds]);
    tiled.mask.first = static_cast<const float*>(args.inputs[DenseAttentionOp::kMask]);
    tiled.output = args.outputs[0];
    tiled.tickets = static_cast<uint32_t*>(args.counters);
  }
};

// A thread takes four columns in each half of a head, which hold whole pairs under either rule.
__global__ __launch_bounds__(kThreads) void turn_kernel(const __grid_constant__ DenseArguments args,
                                                        int head_threads, int row_threads) {
  let_next_kernel_start();
  const DenseAttentionOp& op = args.op;
  const int row = grid_thread() / row_threads;
  const int in_row = grid_thread() - int64_t{row} * row_threads;
  const int columns[] = {in_row % head_threads * 4, in_row % head_threads * 4 + op.head_size / 2};
  const auto head_of = [&](int i) { return (in_row + i * row_threads) / head_threads; };
  wait_for_previous_kernel();
  if (row >= args.tiled.rows) return;

  uint2 raw[kTurnedHeads][2];
#pragma unroll
  for (int i = 0; i < kTurnedHeads; ++i) {
    const int head = min(head_of(i), op.heads + op.kv_heads - 1);
    const Bf16* from =
        head < op.heads
            ? args.queries + int64_t{row} * args.query_columns + head * op.head_size
            : args.keys + int64_t{row} * args.key_columns + (head - op.heads) * op.head_size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raw[i][half] = *reinterpret_cast<const uint2*>(from + columns[half]);
    }
  }
  float4 cos[] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
  float4 sin[2] = {};
  if (const int token = row % args.tiled.entry_rows - op.unrotated; token >= 0) {
    const int64_t table =
        row / args.tiled.entry_rows * args.table_stride + int64_t{token} * op.head_size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cos[half] = *reinterpret_cast<const float4*>(args.cos + table + columns[half]);
      sin[half] = *reinterpret_cast<const float4*>(args.sin + table + columns[half]);
    }
  }
  const auto widen = [](uint2 x) {
    return float4{low_bf16(x.x), high_bf16(x.x), low_bf16(x.y), high_bf16(x.y)};
  };
#pragma unroll
  for (int i = 0; i < kTurnedHeads; ++i) {
    if (head_of(i) >= op.heads + op.kv_heads) return;
    Bf16* to = args.turned + int64_t{row} * args.turned_columns() + head_of(i) * op.head_size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 x = widen(raw[i][half]);
      const float4 other = widen(raw[i][1 - half]);
      const float4 y = op.pairs    ? float4{-x.y, x.x, -x.w, x.z}
                       : half == 0 ? float4{-other.x, -other.y, -other.z, -other.w}
                                   : other;
      const float4 c = cos[half];
      const float4 s = sin[half];
      *reinterpret_cast<uint2*>(to + columns[half]) = {
          pack_bf16(x.x * c.x + y.x * s.x, x.y * c.y + y.y * s.y),
          pack_bf16(x.z * c.z + y.z * s.z, x.w * c.w + y.w * s.w)};
    }
  }
}

template <auto kLaunchTiles>
void launch_dense(const Plan& plan, const LaunchArgs& launch_args) {
  DenseArguments args(plan, launch_args);
  const DenseAttentionOp& op = args.op;
  if (args.cos != nullptr) {
    const int head_threads = op.head_size / kChunk;
    const int row_threads = head_threads * ceil_div(op.heads + op.kv_heads, kTurnedHeads);
    launch(turn_kernel,
           {.grid = dim3(ceil_div(int64_t{args.tiled.rows} * row_threads, kThreads)),
            .threads = kThreads},
           launch_args.stream, args, head_threads, row_threads);
    args.queries = args.turned;
    args.keys = args.turned + op.heads * op.head_size;
    args.query_columns = args.key_columns = args.turned_columns();
  }
  const auto key_array = [&](const Bf16* first, uint32_t columns) {
    const uint32_t head_size = op.head_size;
    return KeyArray{reinterpret_cast<const uint8_t*>(first), 2 * columns, 2 * head_size,
                    2 * columns};
  };
  args.tiled.queries = args.queries;
  args.tiled.query_columns = args.query_columns;
  args.tiled.keys = key_array(args.keys, args.key_columns);
  args.tiled.values = key_array(args.values, args.value_columns);
  kLaunchTiles(args.tiled, launch_args.stream);
}

}  // namespace
}  // namespace attention

std::vector<NamedLaunch> dense_attention_launches() {
  return {
      {"cuda.dense_attention.tiled", attention::launch_dense<attention::launch_tiles>},
      {"cuda.dense_attention.wgmma", attention::launch_dense<attention::launch_warpgroup_tiles>}};
}

}  // namespace nybble::cuda
