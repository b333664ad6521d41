#include "backends/cuda/matmul/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "backends/cuda/families.h"
#include "backends/cuda/matmul/layout.h"
#include "backends/cuda/matmul/schedule.h"
#include "core/error.h"
#include "graph/ops/embedding.h"
#include "graph/ops/linear.h"
#include "graph/ops/moe.h"

namespace nybble::cuda {
namespace {

// The cost model, fitted to an H100.
constexpr double kCyclesPerMicrosecond = 1750;
constexpr double kDecodeCyclesPerChunk = 24;  // With a whole multiprocessor at work.
constexpr double kLaunchMicroseconds = 2;

constexpr int64_t kMaxColumns = 1 << 20;
constexpr int64_t kMaxRows = 1 << 24;  // Of weights in a matrix, and of activations.

// The tokens that a product meets.
struct Load {
  int tokens = 1;
  int top_k = 0;  // 0 for a linear layer.
  int experts = 1;
  bool row_per_pair = false;  // The input has a row for each choice of an expert, not each token.

  bool routed() const { return top_k > 0; }
  int pairs() const { return tokens * std::max(top_k, 1); }
  // Expected under uniform routing.
  double matrices() const {
    return routed() ? experts * (1 - std::pow(1 - double(top_k) / experts, tokens)) : 1;
  }
};

// A launch configuration and its cost, or the reason why there is none.
struct Fit {
  double microseconds = 0;
  std::string refusal;
};

double read_microseconds(const Product& product, const Load& load, const Device& device) {
  const double bytes = load.matrices() * product.weights.panels * product.weights.panel_bytes;
  return bytes / device.bytes_per_second * 1e6;
}

Fit fit_stream(Product& product, const Load& load, const Device& device) {
  if (device.architecture < 90) return {.refusal = "needs bulk copies (sm_90 or later)"};
  if (load.routed() && (load.tokens > kStreamMaxRoutedTokens || load.pairs() > kStreamMaxPairs ||
                        load.experts > kStreamMaxExperts)) {
    return {.refusal = text("takes at most {} tokens, {} choices in all and {} experts",
                            kStreamMaxRoutedTokens, kStreamMaxPairs, kStreamMaxExperts)};
  }
  const PackedShape& weights = product.weights;
  product.stage_chunks = with_decoder(weights.encoding, []<class Decoder>(Decoder) {
    return stream_stage_chunks(Decoder::Codes::kBits);
  });
  const int stage_bytes = kStreamWarps * product.stage_chunks * weights.chunk_bytes;
  const int64_t row_bytes = staged_row_bytes(weights.chunks);
  const int64_t limit = device.shared_bytes_per_block - kStreamStaticBytes;

  int rows = 0;  // Of activations, in shared memory.
  int token_blocks = 1;
  if (load.routed()) {
    // A block's share spans at most two experts, since there are no more of those than blocks.
    product.block_tokens = load.tokens;
    product.blocks = std::max(device.processors, load.pairs());
    rows = load.row_per_pair ? std::min(2 * load.tokens, load.pairs()) : load.tokens;
  } else {
    const int64_t room = limit - 2 * stage_bytes - stream_partial_bytes(kStreamMaxTokens);
    token_blocks = ceil_div(load.tokens, std::clamp<int>(room / row_bytes, 1, kStreamMaxTokens));
    if (token_blocks > 65535) return {.refusal = "too many tokens for one grid"};
    rows = product.block_tokens = ceil_div(load.tokens, token_blocks);
    product.blocks = std::clamp(device.processors / token_blocks, 1, weights.panels);
  }
  const int64_t fixed_bytes = rows * row_bytes + stream_partial_bytes(product.block_tokens);
  product.stages = 2;
  if (fixed_bytes + product.stages * stage_bytes > limit) {
    return {.refusal = text("{} rows of {} activations do not fit in shared memory", rows,
                            product.columns)};
  }
  product.shared_bytes = static_cast<int>(fixed_bytes) + product.stages * stage_bytes;

  const double waves = ceil_div(product.blocks * token_blocks, device.processors);
  const double chunks =
      std::ceil(load.matrices() * weights.panels / product.blocks) * weights.chunks;
  const double cycles = chunks * kDecodeCyclesPerChunk * (product.block_tokens > 8 ? 1.25 : 1);
  const double staging = static_cast<double>(rows * row_bytes) / 32;
  return {
      kLaunchMicroseconds + waves * staging / kCyclesPerMicrosecond +
      std::max(read_microseconds(product, load, device), waves * cycles / kCyclesPerMicrosecond)};
}

// Sizes the rings of a chain of few-token kernels, which fit_stream left at two stages.
//
// A kernel should start beside the one before it, but two of its own blocks must not share a
// multiprocessor while another idles, as happens when they start in the gaps that earlier kernels
// leave. So it claims more than half of the shared memory, unless it fits beside a first product,
// which leaves it exactly one place on each multiprocessor.
void size_rings(Product& first, Product* second, const Device& device) {
  const int64_t limit = device.shared_bytes_per_block - kStreamStaticBytes;
  const int half = static_cast<int>(device.shared_bytes_per_block / 2);
  const auto deepen = [&](Product& product, int64_t room) {
    const int stage_bytes = kStreamWarps * product.stage_chunks * product.weights.chunk_bytes;
    if (product.shared_bytes + stage_bytes <= room) {
      ++product.stages;
      product.shared_bytes += stage_bytes;
    }
    if (2 * product.blocks > device.processors || product.block_tokens > 1) {
      product.shared_bytes = std::max(product.shared_bytes, half);
    }
  };
  const int64_t beside = second == nullptr ? 0 : second->shared_bytes + 2 * kStreamStaticBytes;
  if (std::max(first.shared_bytes, half) + beside <= limit) {
    deepen(first, limit - beside);
  } else {
    deepen(first, limit);
    if (second != nullptr) deepen(*second, limit);
  }
}

Fit fit_tiled(Product& product, const Load& load, const Device& device) {
  if (device.architecture != 90) return {.refusal = "needs wgmma (sm_90)"};
  const PackedShape& weights = product.weights;
  const int row_blocks = ceil_div(weights.panels, kTilePanels);
  const int rows = static_cast<int>(std::ceil(load.pairs() / load.matrices()));

  // Both products of a layer walk one list of tiles, which leaves room for skewed routing.
  const int routed_limit =
      round_up(std::min({4 * rows, load.tokens, kTileMaxTokens}), kTileTokenStep);

  double best = std::numeric_limits<double>::infinity();
  for (int limit = kTileTokenStep; limit <= kTileMaxTokens; limit += kTileTokenStep) {
    if (load.routed() && limit != routed_limit) continue;
    const double items = load.matrices() * ceil_div(rows, limit) * row_blocks;
    const int tile_tokens = round_up(token_tile(0, 0, rows, limit, 0).count, kTileTokenStep);
    const double chunk_cycles = std::max(kTilePanels * kDecodeCyclesPerChunk, 9.0 * tile_tokens);
    const double item_cycles = weights.chunks * chunk_cycles + 16 * tile_tokens + 500;
    const double cycles = std::ceil(items / device.processors) * item_cycles + limit;
    if (cycles < best) {
      best = cycles;
      product.block_tokens = limit;
      product.blocks = load.routed() ? device.processors : std::min<int>(items, device.processors);
    }
  }
  if (ceil_div(int64_t{load.pairs()}, product.block_tokens) + load.experts >
      std::numeric_limits<int>::max() / 2 / row_blocks) {
    return {.refusal = "too many tiles for one launch"};
  }
  product.stage_chunks = weights.chunk_bytes < 1024 ? 2 : 1;
  const int stage_bytes =
      tiled_stage_bytes(weights.chunk_bytes, product.block_tokens, product.stage_chunks);
  const int64_t room = device.shared_bytes_per_block - kTiledStaticBytes - kSwizzleBytes;
  product.stages = std::min<int>(room / stage_bytes, kTiledMaxStages);
  if (product.stages < 2) return {.refusal = "two stages do not fit in shared memory"};
  product.shared_bytes = product.stages * stage_bytes + kSwizzleBytes;
  const double sorting = load.routed() ? kLaunchMicroseconds : 0;
  return {2 * kLaunchMicroseconds + sorting +
          std::max(read_microseconds(product, load, device), best / kCyclesPerMicrosecond)};
}

Product describe(const Weight& weight, bool gated, Activation activation) {
  const int64_t rows = gated ? 2 * round_up(weight.rows, kPanelRows / 2) : weight.rows;
  return {.weights = PackedShape(weight.encoding, rows, weight.columns),
          .features = static_cast<int>(weight.rows),
          .columns = static_cast<int>(weight.columns),
          .gated = gated,
          .activation = activation};
}

std::string summarize(const Product& product) {
  return text("{} blocks, up to {} tokens, {} stages of {} columns", product.blocks,
              product.block_tokens, product.stages, product.stage_chunks * kChunkColumns);
}

std::optional<Rejection> check_sizes(const Problem& problem, int64_t rows) {
  if (rows > kMaxRows) return Rejection{text("takes at most {} rows at a time", kMaxRows)};
  for (const Weight* weight : problem.weights) {
    if (weight != nullptr && (weight->rows > kMaxRows || weight->columns > kMaxColumns)) {
      return Rejection{text("{} is larger than {} x {}", weight->name, kMaxRows, kMaxColumns)};
    }
  }
  return std::nullopt;
}

int64_t reserve(Plan& plan, int64_t bytes) {
  return std::exchange(plan.workspace_bytes, plan.workspace_bytes + round_up(bytes, 256));
}

int64_t reserve_rows(Plan& plan, int64_t rows, int columns) {
  return reserve(plan, rows * round_up(columns, kRowAlignment) * 2);
}

// What linear layers and experts share: the product with x.
template <class Op>
MatmulPlan plan_first_product(const Problem& problem, Plan& plan) {
  const bool gated = problem.weights[Op::kGate] != nullptr;
  MatmulPlan matmul{
      .tokens = static_cast<int>(std::max<int64_t>(problem.inputs[Op::kX].rows(), 1)),
      .output_dtype = problem.outputs[0].dtype,
      .first = describe(*problem.weights[Op::kUp], gated, problem.node.as<Op>().activation)};
  plan.weights.push_back({Op::kUp, &fragment_layout(), gated ? Op::kGate : kAbsent});
  if (matmul.first.columns % kRowAlignment != 0) {
    matmul.workspace.padded_x = reserve_rows(plan, matmul.tokens, matmul.first.columns);
  }
  return matmul;
}

using FitProduct = Fit(Product& product, const Load& load, const Device& device);

template <FitProduct fit_product>
PlanOrRejection plan_linear(const Problem& problem) {
  if (auto rejection = check_sizes(problem, problem.inputs[LinearOp::kX].rows())) return *rejection;
  Plan plan;
  MatmulPlan matmul = plan_first_product<LinearOp>(problem, plan);
  const Fit fit = fit_product(matmul.first, {.tokens = matmul.tokens}, problem.device);
  if (!fit.refusal.empty()) return Rejection{fit.refusal};
  if (fit_product == fit_stream) size_rings(matmul.first, nullptr, problem.device);
  plan.microseconds = fit.microseconds;
  plan.summary = summarize(matmul.first);
  plan.set_parameters(matmul);
  return plan;
}

template <FitProduct fit_product>
PlanOrRejection plan_moe(const Problem& problem) {
  const auto op = problem.node.as<MoeOp>();
  const Weight& down = *problem.weights[MoeOp::kDown];
  if (auto rejection = check_sizes(problem, problem.inputs[MoeOp::kX].rows() * op.top_k)) {
    return *rejection;
  }
  if (down.matrices > kMaxExperts || op.top_k > kMaxTopK) {
    return Rejection{text("takes at most {} of {} experts", kMaxTopK, kMaxExperts)};
  }
  if (op.has_sigmoid() || op.groups > 1 || op.scale != 1 || op.weigh_inputs ||
      problem.weights[MoeOp::kChoiceBias] != nullptr) {
    return Rejection{"routes only by a plain softmax"};
  }
  if (op.rounds_inner()) return Rejection{"cannot round the activations between the products"};
  Plan plan;
  MatmulPlan matmul = plan_first_product<MoeOp>(problem, plan);
  plan.weights.push_back({MoeOp::kDown, &fragment_layout()});
  matmul.second = describe(down, false, Activation::none);
  matmul.experts = static_cast<int>(down.matrices);
  matmul.top_k = op.top_k;
  matmul.routing = op.routing;

  Load load{matmul.tokens, matmul.top_k, matmul.experts};
  for (Product* product : {&matmul.first, &matmul.second}) {
    load.row_per_pair = product == &matmul.second;
    const Fit fit = fit_product(*product, load, problem.device);
    if (!fit.refusal.empty()) return Rejection{fit.refusal};
    plan.microseconds += fit.microseconds;
  }

  const int64_t pairs = load.pairs();
  MatmulWorkspace& workspace = matmul.workspace;
  workspace.hidden = reserve_rows(plan, pairs, matmul.first.features);
  workspace.expert_outputs = reserve_rows(plan, pairs, matmul.second.features);
  workspace.pair_weights = reserve(plan, pairs * 4);
  if (fit_product == fit_stream) {
    size_rings(matmul.first, &matmul.second, problem.device);
  } else {
    const int64_t tiles = pairs / matmul.first.block_tokens + matmul.experts;
    workspace.pair_experts = reserve(plan, pairs * 4);
    workspace.pair_rows = reserve(plan, pairs * 4);
    workspace.row_tokens = reserve(plan, pairs * 4);
    workspace.tiles = reserve(plan, (1 + tiles) * int64_t{sizeof(TokenTile)});
    plan.counter_bytes = int64_t{matmul.experts} * kCounterStride * 4;
  }
  plan.summary = text("up: {}; down: {}", summarize(matmul.first), summarize(matmul.second));
  plan.set_parameters(matmul);
  return plan;
}

PlanOrRejection plan_embedding(const Problem& problem) {
  const Weight& table = *problem.weights[EmbeddingOp::kTable];
  const int64_t ids = problem.inputs[EmbeddingOp::kIds].count();
  if (auto rejection = check_sizes(problem, ids)) return *rejection;
  Plan plan{.microseconds = kLaunchMicroseconds,
            .summary = "one block per id",
            .weights = {{EmbeddingOp::kTable, &fragment_layout()}}};
  plan.set_parameters(EmbeddingPlan{PackedShape(table.encoding, table.rows, table.columns), ids,
                                    static_cast<int>(table.rows), static_cast<int>(table.columns)});
  return plan;
}

}  // namespace

std::vector<KernelEntry> matmul_kernels() {
  return {{kLinearStream, LinearOp::kName, plan_linear<fit_stream>},
          {kLinearTiled, LinearOp::kName, plan_linear<fit_tiled>},
          {kMoeStream, MoeOp::kName, plan_moe<fit_stream>},
          {kMoeTiled, MoeOp::kName, plan_moe<fit_tiled>},
          {kEmbedding, EmbeddingOp::kName, plan_embedding}};
}

}  // namespace nybble::cuda
