// Sampling and log-probabilities in a few passes over the vocabulary, without sorting it.

#include "graph/ops/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/team.h"
#include "graph/ops/adjust_logits.h"
#include "graph/ops/logprobs.h"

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

void score_row(const Routines& routines, std::span<const float> logits, int32_t token,
               int64_t count, float* weights, float* values, int32_t* ranked) {
  const int64_t vocabulary = std::ssize(logits);
  std::fill_n(values, LogprobsOp::kColumns, 0.0F);
  std::fill_n(ranked, LogprobsOp::kColumns, -1);
  if (count < 0 || token < 0 || token >= vocabulary) return;
  const float largest = routines.largest(logits.data(), vocabulary);
  if (!std::isfinite(largest)) return;

  routines.exponentiate(logits.data(), largest, 1, vocabulary, weights);
  const Distribution distribution{routines, logits, weights, largest};
  const auto log_total = static_cast<float>(std::log(distribution.tally(-INFINITY).weight));
  values[0] = logits[token] - largest - log_total;
  ranked[0] =
      static_cast<int32_t>(1 + distribution.tally(std::nextafter(logits[token], INFINITY)).count);

  // An insertion sort that few tokens enter.
  count = std::min({count, vocabulary, int64_t{LogprobsOp::kMostTokens}});
  int32_t* top = ranked + 1;
  for (int32_t id = 0; id < vocabulary && count > 0; ++id) {
    if (id >= count && logits[id] <= logits[top[count - 1]]) continue;
    int64_t place = std::min<int64_t>(id, count - 1);
    for (; place > 0 && logits[id] > logits[top[place - 1]]; --place) top[place] = top[place - 1];
    top[place] = id;
  }
  for (int64_t i = 0; i < count; ++i) values[1 + i] = logits[top[i]] - largest - log_total;
}

// Calls `visit(row, its logits, scratch for as many weights)`.
template <class Visit>
void for_each_logit_row(const Sample& sample, const LaunchArgs& args, const Visit& visit) {
  const int threads = sample.cores.threads;
  parallel_for(threads, threads, [&](int64_t task) {
    for (int64_t row = task; row < sample.rows; row += threads) {
      visit(row, std::span(input(args, 0) + row * sample.vocabulary, sample.vocabulary),
            sample.weights.in(args) + task * sample.vocabulary);
    }
  });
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

Plan plan_logprobs(const Problem& problem, const InstructionSet& set) {
  return plan_sample(problem, set);
}

PlanOrRejection plan_adjust_logits(const Problem& problem) {
  const Operand& logits = problem.inputs[AdjustLogitsOp::kLogits];
  Plan plan{estimate_microseconds(problem, kInstructionSets.back())};
  plan.set_parameters(Sample{{problem.device.processors}, logits.rows(), logits.columns()});
  return plan;
}

void launch_sample(const Plan& plan, const LaunchArgs& args) {
  const auto sample = plan.parameters<Sample>();
  for_each_logit_row(sample, args, [&](int64_t row, std::span<const float> logits, float* weights) {
    output<int32_t>(args)[row] =
        sample_row(*sample.cores.routines, logits,
                   input<SampleSettings>(args, SampleOp::kSettings)[row], weights);
  });
}

void launch_logprobs(const Plan& plan, const LaunchArgs& args) {
  const auto sample = plan.parameters<Sample>();
  for_each_logit_row(sample, args, [&](int64_t row, std::span<const float> logits, float* weights) {
    score_row(*sample.cores.routines, logits, input<int32_t>(args, LogprobsOp::kTokens)[row],
              input<int32_t>(args, LogprobsOp::kCounts)[row], weights,
              output(args, 0) + row * LogprobsOp::kColumns,
              output<int32_t>(args, 1) + row * LogprobsOp::kColumns);
  });
}

void launch_adjust_logits(const Plan& plan, const LaunchArgs& args) {
  const auto sizes = plan.parameters<Sample>();
  const AdjustArrays arrays = AdjustArrays::of(sizes.vocabulary, args);
  parallel_for(sizes.cores.threads, sizes.rows, [&](int64_t row) {
    const AdjustSettings settings = arrays.settings[row];
    for (int32_t token = 0; token < sizes.vocabulary; ++token) {
      arrays.write(row, settings, {.token = token});
    }
    for (const LogitEdit& edit : std::span(arrays.edits + settings.first_edit, settings.edits)) {
      arrays.write(row, settings, edit);
    }
  });
}

}  // namespace nybble::cpu
