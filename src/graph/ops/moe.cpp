#include "graph/ops/moe.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<MoeOp>();
  const int64_t experts = node.weight(MoeOp::kUp)->matrices;
  const int64_t width = check_projection(node, experts, op.activation);
  const int64_t hidden = node.width(MoeOp::kX);
  node.expect_matrices(MoeOp::kDown, {experts, hidden, width});
  node.expect_values(MoeOp::kDownBias, experts * hidden);
  std::vector<Dim> logits = node.input(MoeOp::kX).shape;
  logits.back() = {experts};
  node.expect_shape(MoeOp::kRouterLogits, logits);
  require(op.top_k >= 1 && op.top_k <= experts, "top_k: expected 1 to {}, found {}", experts,
          op.top_k);
  require(op.routing <= Routing::softmax_of_all, "unknown routing {}",
          static_cast<int>(op.routing));
  return {node.input(MoeOp::kX)};
}

struct Route {
  int64_t expert;
  float share;
};

std::vector<Route> route(std::span<const float> logits, const MoeOp& op) {
  std::vector<Route> routes;
  for (const float logit : logits) {
    routes.push_back({std::ssize(routes), std::isnan(logit) ? -INFINITY : logit});
  }
  std::ranges::stable_sort(routes, std::greater{}, &Route::share);
  if (op.routing == Routing::softmax_of_chosen) routes.resize(op.top_k);
  const float largest = routes.front().share;
  float total = 0;
  for (Route& each : routes) total += each.share = std::exp(each.share - largest);
  for (Route& each : routes) each.share /= total;
  routes.resize(op.top_k);
  return routes;
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<MoeOp>();
  const int64_t hidden = args.width(MoeOp::kX);
  const int64_t experts = args.width(MoeOp::kRouterLogits);
#pragma omp parallel for schedule(dynamic)
  for (int64_t row = 0; row < args.rows(MoeOp::kX); ++row) {
    const float* first = args.input(MoeOp::kX) + row * hidden;
    std::vector<float> x(first, first + hidden);
    if (args.round_activations) args.round_activations(MoeOp::kUp, x);
    std::vector<float> inner(args.weights[MoeOp::kUp]->shape[1]);
    std::vector<float> y(hidden);
    float* sum = args.output() + row * hidden;
    std::fill_n(sum, hidden, 0.0F);
    const std::span logits(args.input(MoeOp::kRouterLogits) + row * experts, experts);
    for (const auto [expert, share] : route(logits, op)) {
      project_row(projection_of(args, expert, op.activation), x, inner);
      if (args.round_activations) args.round_activations(MoeOp::kDown, inner);
      project_row({.up = args.weight_part(MoeOp::kDown, expert, experts),
                   .up_bias = args.weight_part(MoeOp::kDownBias, expert, experts)},
                  inner, y);
      for (int64_t i = 0; i < hidden; ++i) sum[i] += share * y[i];
    }
  }
}

}  // namespace

OpDefinition define_moe() {
  return {.name = MoeOp::kName,
          .inputs = {{"x"}, {"router logits", InputKind::f32}},
          .weights = {{.name = "up", .optional = false},
                      {"gate"},
                      {"up bias"},
                      {"gate bias"},
                      {.name = "down", .optional = false},
                      {"down bias"}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
