// The registry entries of the ops that neither multiply matrices nor attend.

#include <algorithm>
#include <bit>
#include <span>

#include "backends/cuda/families.h"
#include "backends/cuda/ops/sizes.h"
#include "backends/cuda/planning.h"
#include "core/error.h"
#include "core/numeric.h"
#include "graph/ops/activate.h"
#include "graph/ops/adjust_logits.h"
#include "graph/ops/cast.h"
#include "graph/ops/concat.h"
#include "graph/ops/feed_tokens.h"
#include "graph/ops/logprobs.h"
#include "graph/ops/rms_norm.h"
#include "graph/ops/sample.h"
#include "graph/ops/sigmoid_gate.h"
#include "graph/ops/take_rows.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kMapBlocksPerProcessor = 16;
constexpr int kMostTeamThreads = 1024;
constexpr int kFewestBlockThreads = 128;
constexpr int64_t kManyRowsPerProcessor = 8;
constexpr int64_t kMostVocabulary = int64_t{1} << 28;

template <class Sizes>
Plan plan_map(const Problem& problem, const Sizes& sizes) {
  return make_plan(streaming_microseconds(problem),
                   text("{} blocks of {} threads", sizes.map.blocks, MapSizes::kThreads), sizes);
}

template <class Sizes>
Plan plan_teams(const Problem& problem, const Sizes& sizes) {
  return make_plan(streaming_microseconds(problem),
                   text("{} threads a row", sizes.teams.team_threads), sizes);
}

PlanOrRejection plan_cast(const Problem& problem) {
  const Operand& x = problem.inputs[0];
  return plan_map(problem,
                  CastSizes{map_over(problem, 1, x.count()), x.dtype, problem.outputs[0].dtype});
}

PlanOrRejection plan_binary(const Problem& problem) {
  for (const int input : {BinaryOp::kA, BinaryOp::kB}) {
    if (auto rejection = reject_unless_bf16(problem, input)) return *rejection;
  }
  const Weight* constant = problem.weights[BinaryOp::kConstant];
  const int64_t period = constant == nullptr
                             ? problem.inputs[BinaryOp::kB].count()
                             : constant->matrices * constant->rows * constant->columns;
  const int64_t rows = period == 0 ? 0 : problem.outputs[0].count() / period;
  return plan_map(problem,
                  BinarySizes{map_over(problem, rows, period), problem.node.as<BinaryOp>().kind});
}

PlanOrRejection plan_activate(const Problem& problem) {
  for (const int input : {ActivateOp::kX, ActivateOp::kUp}) {
    if (auto rejection = reject_unless_bf16(problem, input)) return *rejection;
  }
  return plan_map(problem, ActivateSizes{map_over(problem, 1, problem.outputs[0].count()),
                                         problem.node.as<ActivateOp>().activation});
}

PlanOrRejection plan_sigmoid_gate(const Problem& problem) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const Operand& x = problem.inputs[SigmoidGateOp::kX];
  const Operand& gate = problem.inputs[SigmoidGateOp::kGate];
  return plan_map(problem, SigmoidGateSizes{map_over(problem, x.rows(), x.columns()), gate.dtype,
                                            gate.columns() == 1});
}

PlanOrRejection plan_rope(const Problem& problem) {
  if (auto rejection = reject_unless_bf16(problem)) return *rejection;
  const Operand& x = problem.inputs[RopeOp::kX];
  return plan_map(
      problem,
      RopeSizes{.map = map_over(problem, x.rows(), ceil_div(x.columns(), 2), 1),
                .rope = problem.node.as<RopeOp>(),
                .heads = x.shape[1],
                .head_size = static_cast<int>(x.columns()),
                .frequencies = static_cast<int>(problem.weights[RopeOp::kFrequencies]->columns)});
}

PlanOrRejection plan_take_rows(const Problem& problem) {
  const Operand& taken = problem.outputs[0];
  return plan_map(problem, GatherSizes{map_over(problem, taken.rows(), taken.columns()),
                                       problem.inputs[TakeRowsOp::kX].rows(), taken.dtype});
}

PlanOrRejection plan_feed_tokens(const Problem& problem) {
  return plan_map(problem, GatherSizes{map_over(problem, 1, problem.outputs[0].count(), 1),
                                       problem.inputs[FeedTokensOp::kSampled].count(), DType::i32});
}

PlanOrRejection plan_concat(const Problem& problem) {
  const Operand& joined = problem.outputs[0];
  const auto op = problem.node.as<ConcatOp>();
  const int64_t columns = op.columns(joined.shape);
  const int64_t rows = columns == 0 ? 0 : joined.count() / columns;
  std::vector<PartSizes> parts;
  int64_t first_column = 0;
  for (const Operand& part : problem.inputs) {
    if (part.dtype != joined.dtype) return Rejection{"takes parts of one type"};
    parts.push_back(
        {map_over(problem, rows, op.columns(part.shape)), first_column, columns, joined.dtype});
    first_column += op.columns(part.shape);
  }
  const auto bytes = std::as_bytes(std::span(parts));
  return Plan{.microseconds = streaming_microseconds(problem) +
                              kLaunchMicroseconds * static_cast<double>(parts.size() - 1),
              .summary = text("one launch for each of {} parts", parts.size()),
              .parameter_bytes = {bytes.begin(), bytes.end()}};
}

// Whether neighbouring lanes can round a row of whole octets, block by block.
bool rounds_in_blocks(Format format, float amax, int64_t columns, bool takes_mx) {
  if (format == Format::fp32) return true;
  if (format == Format::mxfp4 || format == Format::mxfp8) return takes_mx && columns % 32 == 0;
  return amax > 0 && (format == Format::fp8 || (format == Format::nvfp4 && columns % 16 == 0));
}

PlanOrRejection plan_rms_norm(const Problem& problem) {
  for (const int input : {RmsNormOp::kX, RmsNormOp::kResidual, RmsNormOp::kExtra}) {
    if (auto rejection = reject_unless_bf16(problem, input)) return *rejection;
  }
  const auto op = problem.node.as<RmsNormOp>();
  const Operand& x = problem.inputs[RmsNormOp::kX];
  const int64_t octets = x.columns() / kOctet;
  const bool fits_whole = x.columns() % kOctet == 0 && !problem.inputs[RmsNormOp::kExtra].present &&
                          octets <= NormSizes::kWholeOctets * NormSizes::kMostWholeThreads;
  const bool rounds = op.rounding.rounds() || op.input_format != Format::fp32;
  if (rounds &&
      !(fits_whole && rounds_in_blocks(op.input_format, op.input_amax, x.columns(), false) &&
        rounds_in_blocks(op.rounding.format, op.rounding.amax, x.columns(), true))) {
    return Rejection{"rounds only rows of whole blocks that fit its registers, with fixed scales"};
  }
  // Many rows go fastest with many loads in flight for each thread.
  const bool many = x.rows() > kManyRowsPerProcessor * problem.device.processors;
  NormSizes sizes{teams_for(x, problem.device), op, rounds || (fits_whole && many)};
  if (sizes.whole) {
    const auto fewest = static_cast<int>(
        std::bit_ceil<uint64_t>(std::max<int64_t>(ceil_div(octets, NormSizes::kWholeOctets), 4)));
    TeamSizes& teams = sizes.teams;
    teams.team_threads = many ? fewest : std::min(teams.team_threads, NormSizes::kMostWholeThreads);
    teams.block_threads = std::max(teams.team_threads, kFewestBlockThreads);
  }
  return plan_teams(problem, sizes);
}

PlanOrRejection plan_quantize(const Problem& problem) {
  const Operand& x = problem.inputs[0];
  return plan_teams(problem, QuantizeSizes{teams_for(problem.inputs[0], problem.device),
                                           problem.node.as<QuantizeOp>(), x.dtype});
}

std::optional<Rejection> reject_vocabulary(const Operand& logits) {
  if (logits.columns() <= kMostVocabulary) return std::nullopt;
  return Rejection{text("takes at most {} tokens, not {}", kMostVocabulary, logits.columns())};
}

PlanOrRejection plan_over_logits(const Problem& problem) {
  const Operand& logits = problem.inputs[0];
  if (auto rejection = reject_vocabulary(logits)) return *rejection;
  return make_plan(streaming_microseconds(problem),
                   text("blocks of {} threads", LogitSizes::kThreads),
                   LogitSizes{static_cast<int>(logits.rows()), static_cast<int>(logits.columns())});
}

PlanOrRejection plan_sample(const Problem& problem) {
  const Operand& logits = problem.inputs[SampleOp::kLogits];
  if (auto rejection = reject_vocabulary(logits)) return *rejection;
  // A row gets more blocks while processors are idle and each thread still has an octet to read.
  int blocks = 1;
  while (problem.device.architecture >= 90 && blocks < SampleSizes::kMostBlocks &&
         2 * blocks * logits.rows() <= problem.device.processors &&
         blocks * SampleSizes::kThreads * kOctet < logits.columns()) {
    blocks *= 2;
  }
  const int64_t warp_tokens = ceil_div(logits.columns(), blocks * SampleSizes::kThreads / 32);
  return make_plan(streaming_microseconds(problem), text("{} blocks a row", blocks),
                   SampleSizes{.rows = static_cast<int>(logits.rows()),
                               .vocabulary = static_cast<int>(logits.columns()),
                               .cluster_blocks = blocks,
                               .warp_tokens = static_cast<int>(round_up(warp_tokens, kOctet))});
}

}  // namespace

MapSizes map_over(const Problem& problem, int64_t rows, int64_t columns, int width) {
  const int64_t blocks = ceil_div(rows * ceil_div(columns, width), MapSizes::kThreads);
  const int64_t most = kMapBlocksPerProcessor * problem.device.processors;
  return {rows, columns, static_cast<int>(std::clamp<int64_t>(blocks, 1, most))};
}

// Few rows want the shortest chain of loads, and many want several blocks on each processor.
TeamSizes teams_for(const Operand& x, const Device& device) {
  const int most = x.rows() <= device.processors ? kMostTeamThreads : kMostTeamThreads / 4;
  const auto octets = std::min<uint64_t>(ceil_div(x.columns(), kOctet), most);
  const auto team_threads = static_cast<int>(std::bit_ceil(octets));
  return {x.rows(), x.columns(), team_threads, std::max(team_threads, kFewestBlockThreads)};
}

std::vector<KernelEntry> small_op_kernels() {
  return {{"cuda.activate", ActivateOp::kName, plan_activate},
          {"cuda.adjust_logits", AdjustLogitsOp::kName, plan_over_logits},
          {"cuda.binary", BinaryOp::kName, plan_binary},
          {"cuda.cast", CastOp::kName, plan_cast},
          {"cuda.concat", ConcatOp::kName, plan_concat},
          {"cuda.feed_tokens", FeedTokensOp::kName, plan_feed_tokens},
          {"cuda.logprobs", LogprobsOp::kName, plan_over_logits},
          {"cuda.quantize", QuantizeOp::kName, plan_quantize},
          {"cuda.rms_norm", RmsNormOp::kName, plan_rms_norm},
          {"cuda.rope", RopeOp::kName, plan_rope},
          {"cuda.sample", SampleOp::kName, plan_sample},
          {"cuda.sigmoid_gate", SigmoidGateOp::kName, plan_sigmoid_gate},
          {"cuda.take_rows", TakeRowsOp::kName, plan_take_rows}};
}

}  // namespace nybble::cuda
