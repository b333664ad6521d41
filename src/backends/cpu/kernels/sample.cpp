// Sampling in a few passes over the vocabulary, without sorting it.

#include "graph/ops/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/team.h"

namespace nybble::cpu {
namespace {

struct Sample {
  Cores cores;
  int64_t rows;
  int64_t vocabulary;
  Scratch<float> weights;  // A row for each thread.
};

// One row's logits, and their probabilities as multiples of the largest.
struct Distribution {
  const Routines& routines;
  std::span<const float> logits;
  const float* weights;
  float largest;

  Tally tally(float threshold, int64_t first, int64_t count) const {
    return routines.tally(&logits[first], weights + first, threshold, count);
  }
  Tally tally(float threshold) const { return tally(threshold, 0, std::ssize(logits)); }

  // The highest threshold, from `low` up, that keeps enough. Each bisection step moves a bound to
  // the nearest logit, so the search ends as soon as no logit lies between them.
  template <class Predicate>
  float raise(float low, const Predicate& keeps_enough) const {
    for (float high = largest; low < high;) {
      const float above = std::nextafter(low, high);
      const Tally kept = tally(std::midpoint(above, high));
      if (keeps_enough(kept)) {
        low = kept.smallest_kept;
      } else {
        high = kept.largest_dropped;
      }
    }
    return low;
  }

  // The kept token at which the running weight passes `target`, or the last, if rounding leaves
  // the total short of it.
  int32_t pick(float threshold, double target) const {
    constexpr int64_t kRun = 1024;
    int64_t run = 0;
    double left = 0;
    for (int64_t first = 0; first < std::ssize(logits) && target >= 0; first += kRun) {
      const double weight =
          tally(threshold, first, std::min(kRun, std::ssize(logits) - first)).weight;
      if (weight == 0) continue;
      run = first;
      left = target;
      target -= weight;
    }
    int32_t token = -1;
    for (int64_t i = run; i < std::min(run + kRun, std::ssize(logits)) && left >= 0; ++i) {
      if (logits[i] < threshold || weights[i] == 0) continue;
      token = static_cast<int32_t>(i);
      left -= weights[i];
    }
    return token;
  }
};

int32_t sample_row(const Routines& routines, std::span<const float> logits,
                   const SampleSettings& settings, float* weights) {
  const int64_t vocabulary = std::ssize(logits);
  const float largest = routines.largest(logits.data(), vocabulary);
  if (!std::isfinite(largest)) return -1;
  if (settings.temperature == 0) {
    return static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());
  }

  routines.exponentiate(logits.data(), largest, settings.temperature, vocabulary, weights);
  const Distribution distribution{routines, logits, weights, largest};
  float threshold = largest + settings.temperature * std::log(std::min(settings.min_p, 1.0F));
  if (settings.top_k >= 1 && settings.top_k < static_cast<float>(vocabulary)) {
    const auto top_k = static_cast<int64_t>(settings.top_k);
    threshold =
        distribution.raise(threshold, [&](const Tally& kept) { return kept.count >= top_k; });
  }
  if (settings.top_p < 1) {
    const double wanted = settings.top_p * distribution.tally(threshold).weight;
    threshold =
        distribution.raise(threshold, [&](const Tally& kept) { return kept.weight >= wanted; });
  }
  return distribution.pick(threshold, settings.draw * distribution.tally(threshold).weight);
}

}  // namespace

Plan plan_sample(const Problem& problem, const InstructionSet& set) {
  const Operand& logits = problem.inputs[SampleOp::kLogits];
  Cores cores = cores_of(problem, set);
  cores.threads = static_cast<int>(std::min<int64_t>(cores.threads, logits.rows()));
  Plan plan{estimate_microseconds(problem, set, static_cast<double>(logits.columns()))};
  plan.set_parameters(Sample{cores, logits.rows(), logits.columns(),
                             reserve<float>(plan, cores.threads * logits.columns())});
  return plan;
}

void launch_sample(const Plan& plan, const LaunchArgs& args) {
  const auto sample = plan.parameters<Sample>();
  const int threads = sample.cores.threads;
  parallel_for(threads, threads, [&](int64_t task) {
    for (int64_t row = task; row < sample.rows; row += threads) {
      const float* logits = input(args, SampleOp::kLogits) + row * sample.vocabulary;
      output<int32_t>(args)[row] =
          sample_row(*sample.cores.routines, {logits, logits + sample.vocabulary},
                     input<SampleSettings>(args, SampleOp::kSettings)[row],
                     sample.weights.in(args) + task * sample.vocabulary);
    }
  });
}

}  // namespace nybble::cpu
