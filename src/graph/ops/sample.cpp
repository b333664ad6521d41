#include "graph/ops/sample.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

constexpr int64_t kSettingsWidth = sizeof(SampleSettings) / sizeof(float);

std::vector<ValueType> infer(const Signature& node) {
  const Dim rows = node.shape(SampleOp::kLogits, 2)[0];
  node.width(SampleOp::kLogits);
  node.expect_shape(SampleOp::kSettings, {rows, {kSettingsWidth}});
  return {{DType::i32, {rows}}};
}

// The smallest mass that passes all three filters.
double threshold(std::vector<double> masses, const SampleSettings& settings) {
  std::ranges::sort(masses, std::greater{});
  double floor = settings.min_p * masses.front();
  if (settings.top_k >= 1 && settings.top_k < static_cast<double>(masses.size())) {
    floor = std::max(floor, masses[static_cast<size_t>(settings.top_k) - 1]);
  }
  std::erase_if(masses, [&](double mass) { return mass < floor; });
  double wanted = settings.top_p * std::reduce(masses.begin(), masses.end());
  for (const double mass : masses) {
    wanted -= mass;
    if (wanted <= 0) return mass;
  }
  return floor;
}

void reference(const ReferenceArgs& args) {
  const int64_t vocabulary = args.width(SampleOp::kLogits);
  for (int64_t row = 0; row < args.rows(SampleOp::kLogits); ++row) {
    const SampleSettings& settings = args.input<SampleSettings>(SampleOp::kSettings)[row];
    const std::vector<double> shares = sampling_shares(
        std::span(args.input(SampleOp::kLogits) + row * vocabulary, vocabulary), settings);
    int32_t token = -1;
    double running = 0;
    for (int32_t i = 0; i < std::ssize(shares) && running <= settings.draw; ++i) {
      if (shares[i] > 0) token = i;
      running += shares[i];
    }
    args.output<int32_t>()[row] = token;
  }
}

}  // namespace

// In f64, so that a sum over a large vocabulary does not blur what it is meant to judge.
std::vector<double> sampling_shares(std::span<const float> logits, const SampleSettings& settings) {
  std::vector<double> shares(logits.size());
  const auto largest = std::ranges::max_element(logits);
  if (!std::isfinite(*largest) ||
      std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); })) {
    return shares;
  }
  if (settings.temperature == 0) {
    shares[largest - logits.begin()] = 1;
    return shares;
  }
  std::ranges::transform(logits, shares.begin(), [&](double logit) {
    return std::exp((logit - *largest) / settings.temperature);
  });
  const double floor = threshold(shares, settings);
  std::ranges::replace_if(shares, [&](double mass) { return mass < floor; }, 0.0);
  const double total = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share /= total;
  return shares;
}

OpDefinition define_sample() {
  return {.name = SampleOp::kName,
          .inputs = {{"logits", InputKind::f32}, {"settings", InputKind::f32}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
