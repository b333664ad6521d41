#include <algorithm>
#include <span>

#include "backends/cuda/attention/tiles.h"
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
constexpr int kTypicalTileRows = 128;
constexpr double kPrefillMicrosecondsPerPage = 2;
constexpr double kWarpgroupMicrosecondsPerPage = 1.1;

std::optional<Rejection> reject_unless_fits(int shared_bytes, const Device& device) {
  if (shared_bytes <= device.shared_bytes_per_block) return std::nullopt;
  return Rejection{text("needs {} bytes of shared memory, and the device has {}", shared_bytes,
                        device.shared_bytes_per_block)};
}

std::optional<Rejection> reject_heads(const AttentionOp& op, int largest) {
  if (op.head_size % kChunk != 0 || op.head_size > largest) {
    return Rejection{text("takes head sizes that are multiples of {} up to {}, not {}", kChunk,
                          largest, op.head_size)};
  }
  if (op.scale <= 0) return Rejection{text("takes a positive scale, not {}", op.scale)};
  return std::nullopt;
}

std::variant<Sizes, Rejection> sizes_of(const Problem& problem, Tiling (*tiling)(int),
                                        bool latent) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const auto op = problem.node.as<AttentionOp>();
  if (op.keys_are_values != latent) {
    return Rejection{latent ? "takes only keys that are values" : "takes separate values"};
  }
  const auto offered = latent ? std::span(&kLatentColumns, 1) : std::span<const int>(kTileColumns);
  if (auto rejection = reject_heads(op, offered.back())) return *rejection;
  const auto columns = std::ranges::lower_bound(offered, op.head_size);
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

// Chooses the tiles, and gives the time that a processor takes for one page of one tile.
template <bool kWarpgroups>
std::variant<double, Rejection> fit_tiles(TiledAttention& tiled, const Device& device,
                                          bool masked = false) {
  if (kWarpgroups) {
    if (device.architecture != 90) return Rejection{"needs wgmma (sm_90)"};
    if (masked) return Rejection{"takes no mask"};
    const WarpgroupTiling tiling = *std::ranges::lower_bound(kWarpgroupTilings, tiled.op.head_size,
                                                             {}, &WarpgroupTiling::columns);
    if (auto rejection = reject_unless_fits(tiling.shared_bytes(), device)) return *rejection;
    tiled.tile_columns = tiling.columns;
    tiled.tile_rows = tiling.rows();
    tiled.resident_blocks = std::min(device.processors, tiled.tiles());
    return kWarpgroupMicrosecondsPerPage;
  }
  tiled.tile_columns = *std::ranges::find_if(kTileColumns, [&](int columns) {
    return columns >= tiled.op.head_size && (!masked || takes_mask(columns));
  });
  tiled.tile_rows = prefill_tiling(tiled.tile_columns).query_rows;
  return kPrefillMicrosecondsPerPage;
}

template <class Parameters>
Plan plan_tiles(const Parameters& parameters, double microseconds) {
  const TiledAttention& tiled = parameters.tiled;
  Plan plan = make_plan(microseconds,
                        text("{} tiles of {} queries, heads padded to {}", tiled.tiles(),
                             tiled.tile_rows, tiled.tile_columns),
                        parameters);
  if (tiled.resident_blocks > 0) plan.counter_bytes = sizeof *tiled.tickets;
  return plan;
}

double rounds_of_tiles(const TiledAttention& tiled, const Device& device) {
  return std::max(1.0, 1.0 * tiled.rows * tiled.op.heads / kTypicalTileRows / device.processors);
}

template <bool kWarpgroups>
PlanOrRejection plan_prefill(const Problem& problem) {
  const auto outcome = sizes_of(problem, prefill_tiling, false);
  if (const auto* rejection = std::get_if<Rejection>(&outcome)) return *rejection;
  const auto& sizes = std::get<Sizes>(outcome);
  TiledAttention tiled{.op = sizes.op,
                       .rounding = {sizes.op.output_format, sizes.op.output_amax},
                       .rows = sizes.rows,
                       .sequences = sizes.sequences,
                       .table_pages = sizes.table_pages};
  const auto page_microseconds = fit_tiles<kWarpgroups>(tiled, problem.device);
  if (const auto* rejection = std::get_if<Rejection>(&page_microseconds)) return *rejection;
  const double walking =
      std::get<double>(page_microseconds) * kTypicalPages * rounds_of_tiles(tiled, problem.device);
  return plan_tiles(
      PrefillSizes{sizes, tiled},
      streaming_microseconds(problem) + kLaunchMicroseconds +
          std::max(walking, reading_microseconds(sizes, problem.device, tiled.tiles())));
}

// The strides of a contiguous array that is broadcast along its axes of size 1.
int64_t broadcast_stride(const Operand& x, size_t axis) {
  if (!x.present || x.shape[axis] == 1) return 0;
  return element_count({x.shape.begin() + static_cast<int64_t>(axis) + 1, x.shape.end()});
}

template <bool kWarpgroups>
PlanOrRejection plan_dense(const Problem& problem) {
  using Op = DenseAttentionOp;
  const auto op = problem.node.as<Op>();
  const AttentionOp heads{
      .heads = op.heads, .kv_heads = op.kv_heads, .head_size = op.head_size, .scale = op.scale};
  if (auto rejection = reject_heads(heads, kTileColumns.back())) return *rejection;
  // Heads are finished apart, so no scale may depend on more than a block of one.
  const bool in_blocks = op.rounding.format == Format::nvfp4 && op.head_size % 16 == 0;
  if (op.rounding.rounds() &&
      (op.rounding.amax == 0 || (!in_blocks && op.rounding.format != Format::fp8))) {
    return Rejection{"rounds only to FP8, or to NVFP4 in whole blocks of a head, with an amax"};
  }
  const Operand& mask = problem.inputs[Op::kMask];
  const Operand& queries = problem.inputs[Op::kQueries];
  const Operand& keys = problem.inputs[Op::kKeys];
  const Operand& bounds = problem.inputs[Op::kBounds];
  const int64_t entry_sequences = bounds.present ? bounds.count() - 1 : 1;
  if (entry_sequences < 1) return Rejection{"takes at least two bounds"};
  const int64_t entries = queries.shape[0];
  for (const int input : {Op::kQueries, Op::kKeys, Op::kValues}) {
    if (auto rejection = reject_unless_bf16(problem, input)) return *rejection;
    const Operand& x = problem.inputs[input];
    if (std::max((x.rows() + entries * entry_sequences) * op.heads, x.columns() * kPage) >
        kMostIndex) {
      return Rejection{
          text("takes at most {} queries, keys, and elements in a page of rows", kMostIndex)};
    }
  }

  DenseSizes sizes{.op = op,
                   .tiled = {.op = heads,
                             .causal = op.causal,
                             .rounding = op.rounding,
                             .rows = static_cast<int>(queries.rows()),
                             .sequences = static_cast<int>(entries * entry_sequences),
                             .entry_rows = static_cast<int>(queries.shape[1]),
                             .entry_keys = static_cast<int>(keys.shape[1]),
                             .entry_sequences = static_cast<int>(entry_sequences),
                             .mask = {nullptr, broadcast_stride(mask, 0), broadcast_stride(mask, 1),
                                      broadcast_stride(mask, 2)}},
                   .query_columns = static_cast<int>(queries.columns()),
                   .key_columns = static_cast<int>(keys.columns()),
                   .value_columns = static_cast<int>(problem.inputs[Op::kValues].columns()),
                   .table_stride = broadcast_stride(problem.inputs[Op::kCos], 0)};
  const auto page_microseconds = fit_tiles<kWarpgroups>(sizes.tiled, problem.device, mask.present);
  if (const auto* rejection = std::get_if<Rejection>(&page_microseconds)) return *rejection;
  const double pages = 1 + 1.0 * sizes.tiled.entry_keys / sizes.tiled.entry_sequences / kPage;
  Plan plan =
      plan_tiles(sizes, kLaunchMicroseconds + std::get<double>(page_microseconds) * pages *
                                                  rounds_of_tiles(sizes.tiled, problem.device));
  if (problem.inputs[Op::kCos].present) {
    plan.workspace_bytes = queries.rows() * sizes.turned_columns() * size_of(DType::bf16);
  }
  return plan;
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
          {"cuda.attention.prefill", AttentionOp::kName, attention::plan_prefill<false>},
          {"cuda.attention.wgmma", AttentionOp::kName, attention::plan_prefill<true>},
          {"cuda.dense_attention.tiled", DenseAttentionOp::kName, attention::plan_dense<false>},
          {"cuda.dense_attention.wgmma", DenseAttentionOp::kName, attention::plan_dense<true>},
          {"cuda.head_linear", HeadLinearOp::kName, attention::plan_head_linear}};
}

}  // namespace nybble::cuda
