// Paged attention for many rows a sequence. One kernel puts keys and values in the cache, and the
// queries in the output if they need preparing. A tiled kernel then replaces those with the
// results.

#include "backends/cuda/attention/head_transform.cuh"
#include "backends/cuda/attention/query_tile.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int kWarpHeads = 4;  // Loaded together, to keep enough bytes in flight.
constexpr int kBlockHeads = kWarps * kWarpHeads;
constexpr int kFewRows = 128;  // Up to here, a row's heads are shared among blocks.

template <int kColumns>
__global__ __launch_bounds__(kThreads, 1) void append_kernel(const __grid_constant__ Arguments args,
                                                             int first_head) {
  let_next_kernel_start();
  HeadTransform<kColumns> transform(args);
  wait_for_previous_kernel();

  const AttentionOp& op = args.op;
  const int row = blockIdx.x;
  const int sequence = args.row_sequences[row];
  const int position = args.positions[row];
  if (sequence < 0) {
    auto* zeros = reinterpret_cast<uint4*>(args.output + args.output_offset(row, 0));
    for (int i = threadIdx.x; i < op.heads * op.head_size / kChunk; i += kThreads) zeros[i] = {};
    return;
  }
  uint8_t* cached = args.cached(args.page_id(sequence, page_of(position)), 0, false) +
                    position % kPage * args.token_bytes();
  transform.turn_to(position);

  const int all_heads = op.heads + op.cached_heads();
  for (int first = first_head + blockIdx.y * kBlockHeads + warp_index(); first < all_heads;
       first += gridDim.y * kBlockHeads) {
    typename HeadTransform<kColumns>::RawHead heads[kWarpHeads];
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = min(first + i * kWarps, all_heads - 1);
      heads[i] = transform.load(args.qkv + args.qkv_offset(row, head));
    }
#pragma unroll
    for (int i = 0; i < kWarpHeads; ++i) {
      const int head = first + i * kWarps;
      if (head >= all_heads) break;
      const bool is_query = head < op.heads;
      const bool is_value = head >= op.heads + op.kv_heads;
      const int kv_head = head - op.heads - (is_value ? op.kv_heads : 0);
      const auto ready =
          is_value ? transform.widen(heads[i]) : transform.apply(heads[i], !is_query);
      uint8_t* slot = cached + args.cache_offset(0, kv_head, is_value);
      if (op.fp8_cache && !is_query) {
        transform.store_codes(ready, is_value ? op.value_scale : op.key_scale, slot);
      } else {
        transform.store(ready, is_query ? args.output + args.output_offset(row, head)
                                        : reinterpret_cast<Bf16*>(slot));
      }
    }
  }
}

template <auto kLaunchTiles>
void launch_prefill(const Plan& plan, const LaunchArgs& launch_args) {
  auto [sizes, tiled] = plan.parameters<PrefillSizes>();
  const Arguments args(sizes, launch_args);
  const AttentionOp& op = args.op;
  const bool prepares =
      args.query_gain != nullptr || args.frequencies > 0 || op.temperature_step != 0;
  launch_append(args, prepares, launch_args.stream);
  if (args.sequences == 0) return;

  const auto cached = [&](bool values) {
    return KeyArray{args.cache + args.cache_offset(0, 0, values),
                    static_cast<uint32_t>(args.cache_offset(1, 0, false)),
                    static_cast<uint32_t>(args.cache_offset(0, 1, false)),
                    static_cast<uint32_t>(args.token_bytes())};
  };
  tiled.spans = reinterpret_cast<const int32_t*>(args.spans);
  tiled.positions = args.positions;
  tiled.page_table = args.page_table;
  tiled.sinks = args.sinks;
  tiled.queries = prepares ? args.output : args.qkv;
  tiled.query_columns = prepares ? op.heads * op.head_size : args.qkv_columns();
  tiled.keys = cached(false);
  tiled.values = cached(true);
  tiled.output = args.output;
  tiled.tickets = static_cast<uint32_t*>(launch_args.counters);
  kLaunchTiles(tiled, launch_args.stream);
}

}  // namespace

void launch_append(const Arguments& args, bool with_queries, Stream stream) {
  const int first_head = with_queries ? 0 : args.op.heads;
  const int heads = args.op.heads + args.op.cached_heads() - first_head;
  const dim3 grid(args.rows, args.rows <= kFewRows ? ceil_div(heads, kBlockHeads) : 1);
  const auto append = [&]<int kColumns>() {
    launch(append_kernel<kColumns>, {.grid = grid, .threads = kThreads}, stream, args, first_head);
  };
  if (args.tile_columns == kLatentColumns) return append.operator()<kLatentColumns>();
  with_tile_columns(args.tile_columns, append);
}

}  // namespace attention

std::vector<NamedLaunch> prefill_launches() {
  return {{"cuda.attention.prefill", attention::launch_prefill<attention::launch_tiles>},
          {"cuda.attention.wgmma", attention::launch_prefill<attention::launch_warpgroup_tiles>}};
}

}  // namespace nybble::cuda
