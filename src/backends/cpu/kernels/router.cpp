#include "backends/cpu/kernels/router.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace nybble::cpu {
namespace {

float ordered(float x) { return std::isnan(x) ? -INFINITY : x; }

// Turns logits into scores. A softmax runs over `count` values of logit(i).
class Scorer {
 public:
  Scorer(const MoeOp& op, int64_t count, const auto& logit) : sigmoid_(op.has_sigmoid()) {
    if (sigmoid_) return;
    for (int64_t i = 0; i < count; ++i) largest_ = std::max(largest_, ordered(logit(i)));
    for (int64_t i = 0; i < count; ++i) total_ += std::exp(ordered(logit(i)) - largest_);
  }

  float operator()(float logit) const {
    logit = ordered(logit);
    return sigmoid_ ? 1 / (1 + std::exp(-logit)) : std::exp(logit - largest_) / total_;
  }

 private:
  bool sigmoid_;
  float largest_ = -INFINITY;
  float total_ = 0;
};

// Sets to NaN the keys of the experts outside the best groups.
void drop_groups(const MoeOp& op, std::span<float> keys, std::span<float> sums) {
  const size_t size = keys.size() / sums.size();
  for (size_t group = 0; group < sums.size(); ++group) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (const float key : keys.subspan(group * size, size)) {
      second = std::max(second, key > best ? std::exchange(best, key) : key);
    }
    sums[group] = ordered(op.keys_per_group == 2 ? best + second : best);
  }
  for (size_t group = 0; group < sums.size(); ++group) {
    int32_t ahead = 0;
    for (size_t other = 0; other < sums.size(); ++other) {
      if (other < group ? sums[other] >= sums[group] : sums[other] > sums[group]) ++ahead;
    }
    if (ahead >= op.top_groups) std::ranges::fill(keys.subspan(group * size, size), NAN);
  }
}

// An insertion sort that keeps only the head of the list, and passes NaN by.
void choose(std::span<const float> keys, std::span<Choice> chosen) {
  size_t seen = 0;
  for (int32_t expert = 0; expert < std::ssize(keys); ++expert) {
    if (std::isnan(keys[expert])) continue;
    size_t place = std::min(seen++, chosen.size());
    for (; place > 0 && keys[expert] > keys[chosen[place - 1].expert]; --place) {
      if (place < chosen.size()) chosen[place] = chosen[place - 1];
    }
    if (place < chosen.size()) chosen[place].expert = expert;
  }
}

}  // namespace

void route(const MoeOp& op, std::span<const float> logits, const float* choice_bias, float* scratch,
           std::span<Choice> chosen) {
  const auto score_all = [&] {
    return Scorer(op, std::ssize(logits), [&](int64_t expert) { return logits[expert]; });
  };
  const std::span keys(scratch, logits.size());
  if (op.groups > 1 || choice_bias != nullptr) {
    const Scorer score = score_all();
    for (size_t i = 0; i < keys.size(); ++i) {
      keys[i] = ordered(score(logits[i]) + (choice_bias == nullptr ? 0 : choice_bias[i]));
    }
  } else {
    std::ranges::transform(logits, keys.begin(), ordered);
  }
  if (op.groups > 1) drop_groups(op, keys, std::span(scratch + keys.size(), op.groups));
  choose(keys, chosen);

  const Scorer score =
      op.routing == Routing::softmax_of_chosen
          ? Scorer(op, op.top_k, [&](int64_t rank) { return logits[chosen[rank].expert]; })
          : score_all();
  float total = 1e-20F;
  for (Choice& choice : chosen) total += choice.share = score(logits[choice.expert]);
  const float factor = op.routing == Routing::sigmoid_renormalized ? op.scale / total : op.scale;
  for (Choice& choice : chosen) choice.share *= factor;
}

}  // namespace nybble::cpu
