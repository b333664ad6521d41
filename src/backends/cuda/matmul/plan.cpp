#include "backends/cuda/matmul/plan.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "backends/cuda/families.h"
#include "backends/cuda/matmul/fit.h"
#include "backends/cuda/matmul/layout.h"
#include "backends/cuda/matmul/library.h"
#include "backends/cuda/matmul/schedule.h"
#include "backends/cuda/planning.h"
#include "core/error.h"
#include "graph/ops/embedding.h"
#include "graph/ops/linear.h"
#include "graph/ops/rms_norm.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kMaxColumns = 1 << 20;
constexpr int64_t kMaxRows = 1 << 24;  // Of weights in a matrix, and of activations.

enum class Path : uint8_t { stream, tiled, overlapped, scaled, library };

using Fitter = Fit(Product& product, const Load& load, const Device& device);

// Under `fp8` and `int8`, a product runs on the 8-bit tensor cores that can hold its weights.
Mma choose_mma(const Problem& problem, const Weight& weight) {
  if (problem.activations == ActivationMode::full) return Mma::bf16;
  const Mma narrowest = narrowest_mma(weight.encoding);
  if (narrowest == Mma::e4m3 && problem.device.architecture < 89) return Mma::bf16;
  const bool could_overflow = narrowest == Mma::int8 && weight.columns >= 1 << 17;
  return could_overflow ? Mma::bf16 : narrowest;
}

Product describe(const Problem& problem, Path path, const Weight& weight, bool gated,
                 Activation activation) {
  const bool codes = problem.inputs[0].dtype == DType::u8;
  const Mma mma = codes ? Mma::e4m3 : choose_mma(problem, weight);
  // The few-token kernel quantizes x itself.
  const Mma x_type = path == Path::stream && !codes ? Mma::bf16 : mma;
  const int64_t rows = gated ? 2 * round_up(weight.rows, kPanelRows / 2) : weight.rows;
  const auto columns = static_cast<int>(weight.columns);
  return {.weights = PackedShape(weight.encoding, mma, rows, columns),
          .matrices = static_cast<int>(weight.matrices),
          .features = static_cast<int>(weight.rows),
          .columns = columns,
          .x_type = x_type,
          .x_row_bytes = round_up(columns * 2 / slot_columns(x_type), kPieceBytes),
          .gated = gated,
          .activation = activation};
}

// Moves a product to the block-scaled tensor cores, if those take its weights and an input that is
// rounded like this. MXFP8 holds every MXFP4 value.
void scale_blocks(Product& product, Format rounded, float amax) {
  const auto has = [&](Format format) {
    return product.weights.mma == Mma::bf16 && product.weights.encoding == encoding_of(format);
  };
  if (has(Format::nvfp4) && rounded == Format::nvfp4) {
    product.x_blocks = {Format::nvfp4, amax};
  } else if (has(Format::mxfp4) && (rounded == Format::mxfp8 || rounded == Format::mxfp4)) {
    product.x_blocks = {Format::mxfp8};
  } else {
    return;
  }
  product.x_row_bytes = product.weights.chunks * block_record_bytes(product.x_blocks.format);
}

constexpr const char* kNotBlockScaled =
    "is for NVFP4 or MXFP4 weights whose activations are rounded to match";

std::string summarize(const Product& product) {
  constexpr std::array kNames{"bf16", "fp8", "int8"};
  return text("{} activations, {} blocks, up to {} tokens, {} stages{}",
              product.block_scaled() ? to_string(product.x_blocks.format)
                                     : kNames.at(static_cast<size_t>(product.weights.mma)),
              product.blocks, product.block_tokens, product.stages,
              product.splits > 1 ? text(", {} splits", product.splits) : "");
}

std::optional<Rejection> check_sizes(const Problem& problem, int64_t rows) {
  if (rows > kMaxRows) return Rejection{text("takes at most {} rows at a time", kMaxRows)};
  for (const Weight* weight : problem.weights) {
    if (weight == nullptr || weight->rows == 1) continue;
    if (weight->rows > kMaxRows || weight->columns > kMaxColumns) {
      return Rejection{text("{} is larger than {} x {}", weight->name, kMaxRows, kMaxColumns)};
    }
  }
  return std::nullopt;
}

// Of a linear layer that takes or gives quantized activations.
std::optional<Rejection> check_codes(const Problem& problem) {
  const auto op = problem.node.as<LinearOp>();
  const Weight& weight = *problem.weights[LinearOp::kUp];
  if (op.rounding.rounds() && op.f32_output) return Rejection{"rounds only a bf16 output"};
  if (op.input_amax == 0) return std::nullopt;
  const bool exact = weight.encoding.element == Element::e4m3;
  if (problem.device.architecture < 89 || narrowest_mma(weight.encoding) != Mma::e4m3 ||
      (!exact && problem.activations == ActivationMode::full)) {
    return Rejection{"takes FP8 codes only for weights that the FP8 tensor cores hold"};
  }
  if (weight.columns % kPieceBytes != 0) {
    return Rejection{text("takes FP8 codes only in multiples of {} columns", kPieceBytes)};
  }
  return std::nullopt;
}

// The first product rounds its own output where its lanes hold whole blocks under a known scale.
void plan_rounding(MatmulPlan& matmul, Path path, const OutputRounding& rounding, int64_t rows,
                   int columns, const Device& device) {
  Product& product = matmul.first;
  if (!rounding.rounds()) return;
  if (path != Path::stream && !product.portable && !product.light && product.splits == 1 &&
      columns % 16 == 0 && rounding.amax != 0 &&
      (rounding.format == Format::nvfp4 || rounding.format == Format::fp8)) {
    product.rounding = rounding;
    return;
  }
  matmul.rounding = {teams_for({DType::bf16, {rows, columns}}, device),
                     {rounding.format, rounding.amax, rounding.codes},
                     DType::bf16};
}

int64_t reserve(Plan& plan, int64_t bytes) {
  return std::exchange(plan.workspace_bytes, plan.workspace_bytes + round_up(bytes, 256));
}

// For bf16 rows that are `stride` columns apart.
ConvertedInput plan_input(Plan& plan, const Product& product, int64_t rows, int stride) {
  if (product.x_type == Mma::bf16 && !product.block_scaled() && 2 * stride == product.x_row_bytes)
    return {};
  return {true, reserve(plan, rows * product.x_row_bytes), reserve(plan, rows * 4)};
}

// What linear layers and experts share: the product with x.
template <class Op>
MatmulPlan plan_first_product(const Problem& problem, Path path, Plan& plan) {
  const bool gated = problem.weights[Op::kGate] != nullptr;
  const auto op = problem.node.as<Op>();
  MatmulPlan matmul{
      .tokens = static_cast<int>(std::max<int64_t>(problem.inputs[Op::kX].rows(), 1)),
      .output_dtype = problem.outputs[0].dtype == DType::f32 ? DType::f32 : DType::bf16,
      .first = describe(problem, path, *problem.weights[Op::kUp], gated, op.activation)};
  if (path >= Path::scaled) scale_blocks(matmul.first, op.x_format, op.x_amax);
  const Product& first = matmul.first;
  plan.weights.push_back(
      {Op::kUp, &fragment_layout(first.weights.mma), gated ? Op::kGate : kAbsent});
  if (problem.inputs[Op::kX].dtype != DType::u8 && path != Path::library) {
    matmul.workspace.x = plan_input(plan, first, matmul.tokens, first.columns);
  }
  return matmul;
}

// Whether the node before is a norm of x, of so few rows that every block can do it for itself.
bool absorbs_norm(const Problem& problem, const MatmulPlan& matmul) {
  constexpr int kMostPasses = 3;
  constexpr int kPassColumns = kStreamWarps * 32 * kPieceBytes / 2;
  const Problem* norm = problem.previous;
  return norm != nullptr && is_plain_rms_norm(norm->node) &&
         norm->node.outputs[RmsNormOp::kNormed] == problem.node.inputs[LinearOp::kX] &&
         norm->weights[RmsNormOp::kGain] != nullptr && !matmul.workspace.x.needed &&
         matmul.first.block_tokens == matmul.tokens &&
         matmul.tokens * ceil_div(matmul.first.columns, kPassColumns) <= kMostPasses;
}

// Sets what a few-token launch does with the one before it.
void follow_previous(const Problem& problem, MatmulPlan& matmul, Plan& plan) {
  plan.absorbs_previous = absorbs_norm(problem, matmul);
  const Plan* before = problem.previous_plan;
  if (plan.absorbs_previous) {
    matmul.norm_epsilon = problem.previous->node.as<RmsNormOp>().epsilon;
    before = problem.previous->previous_plan;
  }
  const bool follows_large = before != nullptr && before->resident_bytes > 0;
  if (size_rings(matmul.first, follows_large, problem.device))
    plan.resident_bytes = matmul.first.shared_bytes;
}

template <Path kPath, Fitter* kFit>
PlanOrRejection plan_linear(const Problem& problem) {
  const auto op = problem.node.as<LinearOp>();
  if (auto rejection = check_codes(problem)) return *rejection;
  if (auto rejection = check_sizes(problem, problem.inputs[LinearOp::kX].rows())) return *rejection;
  Plan plan;
  MatmulPlan matmul = plan_first_product<LinearOp>(problem, kPath, plan);
  Product& product = matmul.first;
  const Fit fit = kFit(product, {.tokens = matmul.tokens}, problem.device);
  if (!fit.refusal.empty()) return Rejection{fit.refusal};
  if (kPath >= Path::scaled && !product.block_scaled()) return Rejection{kNotBlockScaled};
  if (kPath == Path::library) {
    matmul.workspace.library = reserve(plan, LibraryWorkspace(product, matmul.tokens).bytes);
  }
  if (kPath == Path::stream) follow_previous(problem, matmul, plan);
  if (op.input_amax != 0) product.x_step = op.input_amax / kE4M3Max;
  plan_rounding(matmul, kPath, op.rounding, matmul.tokens, product.features, problem.device);
  if (matmul.rounds_apart()) {
    matmul.workspace.unrounded = reserve(plan, int64_t{2} * matmul.tokens * product.features);
  }
  if (product.splits > 1) {
    const int64_t rows = int64_t{product.splits} * round_up(matmul.tokens, kTileTokenStep);
    matmul.workspace.split_sums = reserve(plan, rows * product.weights.panels * kPanelRows * 4);
  }
  plan.microseconds = fit.microseconds;
  plan.summary = kPath == Path::library ? text("{} activations", to_string(product.x_blocks.format))
                                        : summarize(product);
  plan.set_parameters(matmul);
  return plan;
}

void reserve_sorting(Plan& plan, MatmulPlan& matmul, int64_t pairs) {
  MatmulWorkspace& workspace = matmul.workspace;
  const int64_t tiles = pairs / matmul.first.block_tokens + matmul.experts;
  workspace.pair_experts = reserve(plan, pairs * 4);
  workspace.pair_rows = reserve(plan, pairs * 4);
  workspace.row_tokens = reserve(plan, pairs * 4);
  workspace.row_gains = reserve(plan, pairs * 4);
  workspace.tiles = reserve(plan, (1 + tiles) * int64_t{sizeof(TokenTile)});
  plan.counter_bytes = int64_t{matmul.experts} * kCounterStride * 4;
}

template <Path kPath, Fitter* kFit>
PlanOrRejection plan_moe(const Problem& problem) {
  const auto op = problem.node.as<MoeOp>();
  const Weight& down = *problem.weights[MoeOp::kDown];
  if (auto rejection = check_sizes(problem, problem.inputs[MoeOp::kX].rows() * op.top_k)) {
    return *rejection;
  }
  const int64_t experts = problem.inputs[MoeOp::kRouterLogits].columns();
  if (experts > kMaxExperts || op.top_k > kMaxTopK || op.groups > kMaxExpertGroups) {
    return Rejection{text("takes at most {} of {} experts, in {} groups", kMaxTopK, kMaxExperts,
                          kMaxExpertGroups)};
  }
  Plan plan;
  MatmulPlan matmul = plan_first_product<MoeOp>(problem, kPath, plan);
  matmul.second = describe(problem, kPath, down, false, Activation::none);
  if (kPath == Path::scaled) scale_blocks(matmul.second, op.inner_format, op.inner_amax);
  matmul.experts = static_cast<int>(experts);
  matmul.moe = op;
  plan.weights.push_back({MoeOp::kDown, &fragment_layout(matmul.second.weights.mma)});

  Load load{matmul.tokens, op.top_k, matmul.experts};
  for (Product* product : {&matmul.first, &matmul.second}) {
    load.row_per_pair = product == &matmul.second;
    const Fit fit = kFit(*product, load, problem.device);
    if (!fit.refusal.empty()) return Rejection{fit.refusal};
    plan.microseconds += fit.microseconds;
    if (kPath == Path::overlapped && !load.row_per_pair) plan.microseconds -= overlap_gain(fit);
  }

  if (kPath == Path::scaled && !matmul.first.block_scaled() && !matmul.second.block_scaled()) {
    return Rejection{kNotBlockScaled};
  }

  const int64_t pairs = load.pairs();
  const int hidden_columns = aligned_bf16_columns(matmul.first.features);
  MatmulWorkspace& workspace = matmul.workspace;
  workspace.hidden = reserve(plan, pairs * hidden_columns * 2);
  workspace.hidden_x = plan_input(plan, matmul.second, pairs, hidden_columns);
  workspace.expert_outputs =
      reserve(plan, pairs * aligned_bf16_columns(matmul.second.features) * 2);
  workspace.pair_shares = reserve(plan, pairs * 4);
  plan_rounding(matmul, kPath, {op.inner_format, op.inner_amax}, pairs, hidden_columns,
                problem.device);

  const bool adjacent = !matmul.rounds_apart() && !workspace.hidden_x.needed;
  if (kPath == Path::stream) {
    const bool large = size_rings(matmul.first, false, problem.device);
    size_rings(matmul.second, large && adjacent, problem.device);
  } else {
    reserve_sorting(plan, matmul, pairs);
  }
  if (kPath == Path::overlapped) {
    if (problem.device.architecture < 90) return Rejection{"needs dependent launch (sm_90)"};
    if (!adjacent) return Rejection{"the activations are quantized between the two products"};
    matmul.tile_arrivals = tile_arrivals(matmul.first);
  }
  plan.summary = text("up: {}; down: {}", summarize(matmul.first), summarize(matmul.second));
  plan.set_parameters(matmul);
  return plan;
}

PlanOrRejection plan_embedding(const Problem& problem) {
  const Weight& table = *problem.weights[EmbeddingOp::kTable];
  const int64_t ids = problem.inputs[EmbeddingOp::kIds].count();
  if (auto rejection = check_sizes(problem, ids)) return *rejection;
  Plan plan =
      make_plan(kLaunchMicroseconds, "one block per id",
                EmbeddingPlan{PackedShape(table.encoding, Mma::bf16, table.rows, table.columns),
                              ids, static_cast<int>(table.rows), static_cast<int>(table.columns),
                              problem.node.as<EmbeddingOp>().first_id});
  plan.weights = {{EmbeddingOp::kTable, &fragment_layout(Mma::bf16)}};
  return plan;
}

}  // namespace

std::vector<KernelEntry> matmul_kernels() {
  return {{kLinearStream, LinearOp::kName, plan_linear<Path::stream, fit_stream>},
          {kLinearTiled, LinearOp::kName, plan_linear<Path::tiled, fit_tiled>},
          {kMoeStream, MoeOp::kName, plan_moe<Path::stream, fit_stream>},
          {kMoeTiled, MoeOp::kName, plan_moe<Path::tiled, fit_tiled>},
          {kMoeOverlapped, MoeOp::kName, plan_moe<Path::overlapped, fit_tiled>},
          {kLinearPortable, LinearOp::kName, plan_linear<Path::tiled, fit_portable>},
          {kMoePortable, MoeOp::kName, plan_moe<Path::tiled, fit_portable>},
          {kMoePortableOverlapped, MoeOp::kName, plan_moe<Path::overlapped, fit_portable>},
          {kLinearScaled, LinearOp::kName, plan_linear<Path::scaled, fit_scaled>},
          {kMoeScaled, MoeOp::kName, plan_moe<Path::scaled, fit_scaled>},
          {kLinearLibrary, LinearOp::kName, plan_linear<Path::library, fit_library>},
          {kEmbedding, EmbeddingOp::kName, plan_embedding}};
}

}  // namespace nybble::cuda
