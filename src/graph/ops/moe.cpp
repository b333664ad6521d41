#include "graph/ops/moe.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "core/error.h"
#include "formats/quantize.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

void check_routing(const MoeOp& op, int64_t experts) {
  require(op.routing <= Routing::sigmoid_renormalized, "unknown routing {}",
          static_cast<int>(op.routing));
  require(op.groups >= 1 && experts % op.groups == 0,
          "groups: expected a divisor of the {} experts, found {}", experts, op.groups);
  require(op.top_groups >= 1 && op.top_groups <= op.groups,
          "top_groups: expected 1 to {}, found {}", op.groups, op.top_groups);
  const int64_t group_size = experts / op.groups;
  const int64_t most_keys = op.groups == 1 ? 2 : std::min<int64_t>(2, group_size);
  require(op.keys_per_group >= 1 && op.keys_per_group <= most_keys,
          "the scores that rank a group: expected 1 to {}, found {}", most_keys, op.keys_per_group);
  require(op.top_k >= 1 && op.top_k <= op.top_groups * group_size,
          "top_k: expected 1 to {}, found {}", op.top_groups * group_size, op.top_k);
  require(std::isfinite(op.scale), "scale: expected a finite number, found {}", op.scale);
}

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<MoeOp>();
  const int64_t held = node.weight(MoeOp::kUp)->matrices;
  const int64_t width = check_projection(node, held, op.activation);
  const int64_t hidden = node.width(MoeOp::kX);
  node.expect_matrices(MoeOp::kDown, {held, hidden, width});
  node.expect_values(MoeOp::kDownBias, held * hidden);
  require(op.first_expert >= 0, "first_expert: expected at least 0, found {}", op.first_expert);
  const int64_t experts = op.is_share ? node.width(MoeOp::kRouterLogits) : held;
  require(op.first_expert + held <= experts, "expected experts below {}, found {} from {} on",
          experts, held, op.first_expert);
  std::vector<Dim> logits = node.input(MoeOp::kX).shape;
  logits.back() = {experts};
  node.expect_shape(MoeOp::kRouterLogits, logits);
  node.expect_values(MoeOp::kChoiceBias, experts);
  check_routing(op, experts);
  if (op.rounds_inner()) check_quantization({op.inner_format, op.inner_amax});
  return {node.input(MoeOp::kX)};
}

float ordered(float x) { return std::isnan(x) ? -INFINITY : x; }

std::vector<float> scores_of(const MoeOp& op, std::vector<float> logits) {
  const float largest = std::ranges::max(logits);
  float total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  for (float& x : logits) {
    x = op.has_sigmoid() ? 1 / (1 + std::exp(-x)) : std::exp(x - largest) / total;
  }
  return logits;
}

// The positions of the keys, largest first.
std::vector<int64_t> ranking(std::span<const float> keys) {
  std::vector<int64_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t i) { return ordered(keys[i]); });
  return order;
}

std::vector<int64_t> choose(const MoeOp& op, std::span<const float> keys) {
  std::vector<int64_t> experts = ranking(keys);
  const int64_t group_size = std::ssize(keys) / op.groups;
  std::vector<float> sums(op.groups);
  std::vector<int32_t> counts(op.groups);
  for (const int64_t expert : experts) {
    const int64_t group = expert / group_size;
    if (counts[group]++ < op.keys_per_group) sums[group] += keys[expert];
  }
  const std::vector<int64_t> groups = ranking(sums);
  for (const int64_t dropped : std::span(groups).subspan(op.top_groups)) {
    std::erase_if(experts, [&](int64_t expert) { return expert / group_size == dropped; });
  }
  experts.resize(op.top_k);
  return experts;
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<MoeOp>();
  const int64_t hidden = args.width(MoeOp::kX);
  const int64_t experts = args.width(MoeOp::kRouterLogits);
  const int64_t held = args.weights[MoeOp::kUp]->shape[0];
#pragma omp parallel for schedule(dynamic)
  for (int64_t row = 0; row < args.rows(MoeOp::kX); ++row) {
    const float* token = args.input(MoeOp::kX) + row * hidden;
    std::vector<float> x(hidden);
    std::vector<float> inner(args.weights[MoeOp::kUp]->shape[1]);
    std::vector<float> y(hidden);
    float* sum = args.output() + row * hidden;
    std::fill_n(sum, hidden, 0.0F);
    const std::span logits(args.input(MoeOp::kRouterLogits) + row * experts, experts);
    for (const auto [chosen, share] : route_token(op, logits, args.weight(MoeOp::kChoiceBias))) {
      const int64_t expert = chosen - op.first_expert;
      if (expert < 0 || expert >= held) continue;
      for (int64_t i = 0; i < hidden; ++i) x[i] = (op.weigh_inputs ? share : 1) * token[i];
      if (args.round_activations) args.round_activations(MoeOp::kUp, x);
      project_row(projection_of(args, expert, op.activation), x, inner);
      if (op.rounds_inner()) fake_quantize_row(op.inner_format, inner, op.inner_amax);
      if (args.round_activations) args.round_activations(MoeOp::kDown, inner);
      project_row({.up = args.weight_part(MoeOp::kDown, expert, held),
                   .up_bias = args.weight_part(MoeOp::kDownBias, expert, held)},
                  inner, y);
      for (int64_t i = 0; i < hidden; ++i) sum[i] += (op.weigh_inputs ? 1 : share) * y[i];
    }
  }
}

}  // namespace

std::vector<Route> route_token(const MoeOp& op, std::span<const float> logits,
                               const float* choice_bias) {
  std::vector<float> keys(logits.size());
  std::ranges::transform(logits, keys.begin(), ordered);
  std::vector<float> scores = scores_of(op, keys);
  if (op.groups > 1 || choice_bias != nullptr) keys = scores;
  for (size_t i = 0; choice_bias != nullptr && i < keys.size(); ++i) keys[i] += choice_bias[i];
  const std::vector<int64_t> experts = choose(op, keys);

  if (op.routing == Routing::softmax_of_chosen) {
    std::vector<float> chosen(logits.size(), -INFINITY);
    for (const int64_t expert : experts) chosen[expert] = ordered(logits[expert]);
    scores = scores_of(op, chosen);
  }
  float total = 1e-20F;
  for (const int64_t expert : experts) total += scores[expert];
  if (op.routing != Routing::sigmoid_renormalized) total = 1;

  std::vector<Route> routes;
  routes.reserve(experts.size());
  for (const int64_t expert : experts)
    routes.push_back({expert, scores[expert] / total * op.scale});
  return routes;
}

OpDefinition define_moe() {
  return {.name = MoeOp::kName,
          .inputs = {{"x"}, {"router logits", InputKind::f32}},
          .weights = {{.name = "up", .optional = false},
                      {"gate"},
                      {"up bias"},
                      {"gate bias"},
                      {.name = "down", .optional = false},
                      {"down bias"},
                      {"choice bias"}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
