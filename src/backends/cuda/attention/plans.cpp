#include <algorithm>
#include <span>

#include "backends/cuda/attention/schedule.h"
#include "backends/cuda/families.h"
#include "backends/cuda/planning.h"
#include "core/error.h"
#include "graph/ops/head_linear.h"

namespace nybble::cuda {
namespace attention {
namespace {

constexpr int64_t kMostIndex = int64_t{1} << 30;  // Leaves headroom in 32-bit indices.
constexpr int kMostGridSide = 65535;              // A grid's second or third axis.
constexpr int kDecodeBlocksPerProcessor = 3;

// Lengths are known only on the device, so the kernels are compared at a typical one.
constexpr int kTypicalPages = 16;
constexpr double kPrefillMicrosecondsPerPage = 2;
// Not measured. It is set above the other, so that this kernel runs only on request.
constexpr double kWarpgroupMicrosecondsPerPage = 2.1;

std::optional<Rejection> reject_unless_fits(int shared_bytes, const Device& device) {
  if (shared_bytes <= device.shared_bytes_per_block) return std::nullopt;
  return Rejection{text("needs {} bytes of shared memory, and the device has {}", shared_bytes,
                        device.shared_bytes_per_block)};
}

std::variant<Sizes, Rejection> sizes_of(const Problem& problem, Tiling (*tiling)(int),
                                        bool latent) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const auto op = problem.node.as<AttentionOp>();
  if (op.keys_are_values != latent) {
    return Rejection{latent ? "takes only keys that are values" : "takes separate values"};
  }
  const auto offered = latent ? std::span(&kLatentColumns, 1) : std::span<const int>(kTileColumns);
  const auto columns = std::ranges::lower_bound(offered, op.head_size);
  if (op.head_size % kChunk != 0 || columns == offered.end()) {
    return Rejection{text("takes head sizes that are multiples of {} up to {}, not {}", kChunk,
                          offered.back(), op.head_size)};
  }
  if (op.scale <= 0) return Rejection{text("takes a positive scale, not {}", op.scale)};
  if (auto rejection = reject_unless_fits(tiling(*columns).shared_bytes(), problem.device)) {
    return *rejection;
  }
  const int64_t rows = problem.inputs[AttentionOp::kQkv].shape[0];
  const Shape& table = problem.inputs[AttentionOp::kPageTable].shape;
  const int64_t page_elements = problem.inputs[AttentionOp::kQkv].columns() * kPage;
  if (std::max({(rows + table[0]) * op.heads, table[1] * kPage, page_elements}) > kMostIndex) {
    return Rejection{
        text("takes at most {} queries, positions, and elements in a page of rows", kMostIndex)};
  }
  const Weight* frequencies = problem.weights[AttentionOp::kFrequencies];
  return Sizes{.op = op,
               .frequencies = frequencies == nullptr ? 0 : static_cast<int>(frequencies->columns),
               .rows = static_cast<int>(rows),
               .sequences = static_cast<int>(table[0]),
               .table_pages = static_cast<int>(table[1]),
               .tile_columns = *columns};
}

// The most pages that one row can see.
int reach_in_pages(const Sizes& sizes) {
  int pages = sizes.table_pages;
  for (const int limit : {sizes.op.window, sizes.op.chunk}) {
    if (limit != 0) pages = std::min(pages, limit / kPage + 2);
  }
  return pages;
}

// The time for `blocks` blocks to read a typical context each.
double reading_microseconds(const Sizes& sizes, const Device& device, double blocks) {
  const double page_bytes = static_cast<double>(sizes.op.page_bytes()) / sizes.op.kv_heads;
  return 1e6 * blocks * kTypicalPages * page_bytes / device.bytes_per_second;
}

template <bool kLatent>
PlanOrRejection plan_splits(const Problem& problem) {
  auto outcome = sizes_of(problem, kLatent ? latent_tiling : decode_tiling, kLatent);
  if (const auto* rejection = std::get_if<Rejection>(&outcome)) return *rejection;
  auto& sizes = std::get<Sizes>(outcome);
  if (sizes.rows > kMostGridSide) {
    return Rejection{text("takes at most {} rows, not {}", kMostGridSide, sizes.rows)};
  }
  // One long row should be able to use every processor, as long as all blocks are resident at once.
  const int row_blocks = sizes.op.kv_heads * sizes.group_tiles();
  const int processors = problem.device.processors;
  const int room = kDecodeBlocksPerProcessor * processors / (std::max(sizes.rows, 1) * row_blocks);
  sizes.splits = std::max(1, std::min({room, processors / row_blocks, reach_in_pages(sizes) + 1}));

  Plan plan = make_plan(2 * kLaunchMicroseconds +
                            reading_microseconds(sizes, problem.device, sizes.rows * row_blocks),
                        text("{} x {} blocks a row, heads padded to {}", row_blocks, sizes.splits,
                             sizes.tile_columns),
                        sizes);
  if (sizes.splits > 1) {
    plan.workspace_bytes = sizes.partial_offset(sizes.rows, 0, 0) * size_of(DType::f32);
  }
  return plan;
}

Plan plan_tiles(const Problem& problem, const Sizes& sizes, int tile_rows, int columns,
                double page_microseconds) {
  const int tiles = slot_count(sizes, tile_rows) * sizes.op.kv_heads;
  const double full_tiles = 1.0 * sizes.rows * sizes.op.heads / tile_rows;
  const double walking =
      page_microseconds * kTypicalPages * std::max(1.0, full_tiles / problem.device.processors);
  return make_plan(streaming_microseconds(problem) + kLaunchMicroseconds +
                       std::max(walking, reading_microseconds(sizes, problem.device, tiles)),
                   text("{} tiles of {} queries, heads padded to {}", tiles, tile_rows, columns),
                   sizes);
}

PlanOrRejection plan_prefill(const Problem& problem) {
  const auto outcome = sizes_of(problem, prefill_tiling, false);
  if (const auto* rejection = std::get_if<Rejection>(&outcome)) return *rejection;
  const auto& sizes = std::get<Sizes>(outcome);
  return plan_tiles(problem, sizes, prefill_tiling(sizes.tile_columns).query_rows,
                    sizes.tile_columns, kPrefillMicrosecondsPerPage);
}

PlanOrRejection plan_warpgroups(const Problem& problem) {
  auto outcome = sizes_of(problem, prefill_tiling, false);
  if (const auto* rejection = std::get_if<Rejection>(&outcome)) return *rejection;
  auto& sizes = std::get<Sizes>(outcome);
  const Device& device = problem.device;
  const WarpgroupTiling tiling = WarpgroupTiling::for_head(sizes.op.head_size);
  if (device.architecture != 90) return Rejection{"needs wgmma (sm_90)"};
  if (sizes.op.head_size > tiling.columns) {
    return Rejection{text("takes head sizes up to {}, not {}", tiling.columns, sizes.op.head_size)};
  }
  if (auto rejection = reject_unless_fits(tiling.shared_bytes(), device)) return *rejection;
  sizes.resident_blocks =
      std::min(device.processors, slot_count(sizes, WarpgroupTiling::kRows) * sizes.op.kv_heads);
  return plan_tiles(problem, sizes, WarpgroupTiling::kRows, tiling.columns,
                    kWarpgroupMicrosecondsPerPage);
}

PlanOrRejection plan_head_linear(const Problem& problem) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const bool transposed = problem.node.as<HeadLinearOp>().transposed;
  const Weight& matrices = *problem.weights[HeadLinearOp::kMatrices];
  const Shape& x = problem.inputs[HeadLinearOp::kX].shape;
  const int64_t outputs = problem.outputs[0].columns();
  if (std::max({x[0], x[2] * outputs}) > kMostIndex || std::max(x[1], outputs) > kMostGridSide) {
    return Rejection{text("takes at most {} heads and outputs, and {} tokens and weights a head",
                          kMostGridSide, kMostIndex)};
  }
  return make_plan(streaming_microseconds(problem),
                   text("tiles of {} tokens and outputs", HeadLinearSizes::kTile),
                   HeadLinearSizes{transposed, static_cast<int>(x[0]), static_cast<int>(x[1]),
                                   static_cast<int>(x[2]),
                                   static_cast<int>(transposed ? matrices.rows : matrices.columns),
                                   static_cast<int>(outputs)});
}

}  // namespace
}  // namespace attention

std::vector<KernelEntry> attention_kernels() {
  return {{"cuda.attention.decode", AttentionOp::kName, attention::plan_splits<false>},
          {"cuda.attention.latent", AttentionOp::kName, attention::plan_splits<true>},
          {"cuda.attention.prefill", AttentionOp::kName, attention::plan_prefill},
          {"cuda.attention.wgmma", AttentionOp::kName, attention::plan_warpgroups},
          {"cuda.head_linear", HeadLinearOp::kName, attention::plan_head_linear}};
}

}  // namespace nybble::cuda
