#include "graph/ops/moe.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/projection.h"
#include "backends/cpu/kernels/router.h"
#include "backends/cpu/team.h"
#include "formats/quantize.h"

namespace nybble::cpu {
namespace {

struct Moe {
  Cores cores;
  MoeOp op;
  Projection up;
  Projection down;
  int64_t tokens;
  int64_t experts;
  int64_t held_experts;
  Scratch<Choice> choices;
  Scratch<int64_t> expert_rows;
  Scratch<float> keys;
  Scratch<int32_t> row_tokens;
  Scratch<float> row_shares;
  Scratch<Tile> tiles;
  Scratch<std::byte> staged;
  Scratch<float> inner;
  Scratch<float> expert_outputs;

  bool holds(int64_t expert) const {
    return expert >= op.first_expert && expert < op.first_expert + held_experts;
  }
};

// A counting sort, which gives each choice its row and each row its token.
std::span<const Tile> group_by_expert(const Moe& moe, const LaunchArgs& args,
                                      std::span<Choice> choices) {
  int64_t* expert_rows = moe.expert_rows.in(args);
  std::fill_n(expert_rows, moe.experts, 0);
  for (const Choice& choice : choices)
    expert_rows[choice.expert] += moe.holds(choice.expert) ? 1 : 0;

  Tile* end = moe.tiles.in(args);
  for (int64_t expert = 0, first_row = 0; expert < moe.experts; ++expert) {
    const int64_t rows = std::exchange(expert_rows[expert], first_row);
    end = append_tiles(end, expert - moe.op.first_expert, first_row, rows);
    first_row += rows;
  }
  for (int64_t i = 0; i < std::ssize(choices); ++i) {
    if (!moe.holds(choices[i].expert)) continue;
    choices[i].row = expert_rows[choices[i].expert]++;
    moe.row_tokens.in(args)[choices[i].row] = static_cast<int32_t>(i / moe.op.top_k);
    moe.row_shares.in(args)[choices[i].row] = choices[i].share;
  }
  return {moe.tiles.in(args), end};
}

void run_pass(const Moe& moe, const LaunchArgs& args, int64_t first_token, int64_t tokens) {
  const int64_t top_k = moe.op.top_k;
  const int64_t hidden = moe.down.outputs;
  const std::span choices(moe.choices.in(args), tokens * top_k);
  for_each_row(moe.cores.threads, tokens, moe.experts * top_k, [&](int64_t token) {
    const float* logits = input(args, MoeOp::kRouterLogits) + (first_token + token) * moe.experts;
    route(moe.op, {logits, logits + moe.experts}, weight(args, MoeOp::kChoiceBias),
          moe.keys.in(args) + token * router_scratch(moe.op, moe.experts),
          choices.subspan(token * top_k, top_k));
  });

  const std::span<const Tile> tiles = group_by_expert(moe, args, choices);
  if (tiles.empty()) {
    std::fill_n(output(args) + first_token * hidden, tokens * hidden, 0.0F);
    return;
  }
  project(moe.cores, moe.up, tiles,
          {.x = input(args, MoeOp::kX) + first_token * hidden,
           .x_rows = moe.row_tokens.in(args),
           .row_factors = moe.op.weigh_inputs ? moe.row_shares.in(args) : nullptr,
           .matrices = weight<std::byte>(args, MoeOp::kUp),
           .bias = weight(args, MoeOp::kUpBias),
           .gate_bias = weight(args, MoeOp::kGateBias),
           .staged = moe.staged.in(args),
           .y = moe.inner.in(args)});
  if (moe.op.rounds_inner()) {
    const int64_t width = moe.up.outputs;
    for_each_row(
        moe.cores.threads, tiles.back().first_row + tiles.back().rows, width, [&](int64_t row) {
          fake_quantize_row(moe.op.inner_format, std::span(moe.inner.in(args) + row * width, width),
                            moe.op.inner_amax);
        });
  }
  project(moe.cores, moe.down, tiles,
          {.x = moe.inner.in(args),
           .matrices = weight<std::byte>(args, MoeOp::kDown),
           .bias = weight(args, MoeOp::kDownBias),
           .staged = moe.staged.in(args),
           .y = moe.expert_outputs.in(args)});

  for_each_row(moe.cores.threads, tokens, hidden * top_k, [&](int64_t token) {
    float* y = output(args) + (first_token + token) * hidden;
    std::fill_n(y, hidden, 0.0F);
    for (const Choice choice : choices.subspan(token * top_k, top_k)) {
      if (!moe.holds(choice.expert)) continue;
      const float* term = moe.expert_outputs.in(args) + choice.row * hidden;
      const float share = moe.op.weigh_inputs ? 1 : choice.share;
#pragma omp simd
      for (int64_t i = 0; i < hidden; ++i) y[i] += share * term[i];
    }
  });
}

}  // namespace

Plan plan_moe(const Problem& problem, const InstructionSet& set) {
  Plan plan;
  const auto op = problem.node.as<MoeOp>();
  Moe moe{.cores = cores_of(problem, set),
          .op = op,
          .up = plan_projection(problem, set, MoeOp::kUp, MoeOp::kGate, op.activation, plan),
          .down = plan_projection(problem, set, MoeOp::kDown, kAbsent, Activation::none, plan),
          .tokens = problem.outputs[0].rows(),
          .experts = problem.inputs[MoeOp::kRouterLogits].columns(),
          .held_experts = problem.weights[MoeOp::kUp]->matrices};

  const int64_t rows = std::min(moe.tokens, kPassTokens) * op.top_k;
  const int64_t busy_experts = std::min(rows, moe.held_experts);
  moe.choices = reserve<Choice>(plan, rows);
  moe.expert_rows = reserve<int64_t>(plan, moe.experts);
  moe.keys = reserve<float>(plan, rows / op.top_k * router_scratch(op, moe.experts));
  moe.row_tokens = reserve<int32_t>(plan, rows);
  moe.row_shares = reserve<float>(plan, rows);
  moe.tiles = reserve<Tile>(plan, busy_experts + rows / kTileRows);
  moe.staged = reserve<std::byte>(
      plan, rows * std::max(moe.up.staged_row_bytes(), moe.down.staged_row_bytes()));
  moe.inner = reserve<float>(plan, rows * moe.up.outputs);
  moe.expert_outputs = reserve<float>(plan, rows * moe.down.outputs);
  plan.set_parameters(moe);

  plan.microseconds = estimate_microseconds(
      problem, set, op.top_k * (flops_per_row(moe.up) + flops_per_row(moe.down)) / moe.down.outputs,
      busy_experts * (packed_bytes(moe.up) + packed_bytes(moe.down)));
  return plan;
}

void launch_moe(const Plan& plan, const LaunchArgs& args) {
  const auto moe = plan.parameters<Moe>();
  for (int64_t first = 0; first < moe.tokens; first += kPassTokens) {
    run_pass(moe, args, first, std::min(kPassTokens, moe.tokens - first));
  }
}

}  // namespace nybble::cpu
