#include "graph/ops/linear.h"

#include <algorithm>
#include <array>

#include "backends/cpu/kernels/projection.h"

namespace nybble::cpu {
namespace {

struct Linear {
  Cores cores;
  Projection projection;
  int64_t tokens;
  Scratch<std::byte> staged;
};

}  // namespace

Plan plan_linear(const Problem& problem, const InstructionSet& set) {
  Plan plan;
  const Projection projection = plan_projection(problem, set, LinearOp::kUp, LinearOp::kGate,
                                                problem.node.as<LinearOp>().activation, plan);
  const int64_t tokens = problem.outputs[0].rows();
  const int64_t staged_bytes = std::min(tokens, kPassTokens) * projection.staged_row_bytes();
  plan.set_parameters(
      Linear{cores_of(problem, set), projection, tokens, reserve<std::byte>(plan, staged_bytes)});
  plan.microseconds = estimate_microseconds(
      problem, set, flops_per_row(projection) / projection.outputs, packed_bytes(projection));
  return plan;
}

void launch_linear(const Plan& plan, const LaunchArgs& args) {
  const auto [cores, projection, tokens, staged] = plan.parameters<Linear>();
  std::array<Tile, ceil_div(kPassTokens, kTileRows)> tiles;
  for (int64_t first = 0; first < tokens; first += kPassTokens) {
    Tile* end = append_tiles(tiles.data(), 0, 0, std::min(kPassTokens, tokens - first));
    project(cores, projection, {tiles.data(), end},
            {.x = input(args, LinearOp::kX) + first * projection.panel.columns,
             .matrices = weight<std::byte>(args, LinearOp::kUp),
             .bias = weight(args, LinearOp::kUpBias),
             .gate_bias = weight(args, LinearOp::kGateBias),
             .staged = staged.in(args),
             .y = output(args) + first * projection.outputs});
  }
}

}  // namespace nybble::cpu
