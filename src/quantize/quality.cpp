#include "quantize/quality.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/parallel.h"

namespace nybble::quantizer {
namespace {

struct Score {
  double surprise;
  double base_surprise;
  double kl;
  bool agrees;
};

Score score(const float* own, const float* base, int64_t vocabulary, int64_t next) {
  const int64_t own_best = std::max_element(own, own + vocabulary) - own;
  const int64_t base_best = std::max_element(base, base + vocabulary) - base;
  double own_sum = 0;
  double base_sum = 0;
  double gaps = 0;
  for (int64_t i = 0; i < vocabulary; ++i) {
    const float own_logit = own[i] - own[own_best];
    const float base_logit = base[i] - base[base_best];
    const float weight = std::exp(base_logit);
    own_sum += std::exp(own_logit);
    base_sum += weight;
    gaps += weight * (base_logit - own_logit);
  }
  return {.surprise = std::log(own_sum) + own[own_best] - own[next],
          .base_surprise = std::log(base_sum) + base[base_best] - base[next],
          .kl = gaps / base_sum + std::log(own_sum / base_sum),
          .agrees = own_best == base_best};
}

}  // namespace

void QualityMeter::add(const TokenIds& ids, const Tensor& logits, const Tensor& base_logits) {
  const int64_t vocabulary = logits.shape[1];
  std::vector<Score> scores(ids.size() - 1);
  parallel_for(std::ssize(scores), threads_, [&](int64_t row) {
    scores[row] = score(logits.as<float>() + row * vocabulary,
                        base_logits.as<float>() + row * vocabulary, vocabulary, ids[row + 1]);
  });
  for (const Score& one : scores) {
    require(std::isfinite(one.kl), "the logits are not finite: the weights may be damaged");
    ++tokens_;
    agreements_ += one.agrees ? 1 : 0;
    surprise_ += one.surprise;
    base_surprise_ += one.base_surprise;
    kl_ += one.kl;
  }
}

Quality QualityMeter::result() const {
  require(tokens_ > 0, "text: expected at least two tokens in a row");
  const auto count = static_cast<double>(tokens_);
  return {.tokens = tokens_,
          .perplexity = std::exp(surprise_ / count),
          .base_perplexity = std::exp(base_surprise_ / count),
          .kl = kl_ / count,
          .top1_agreement = static_cast<double>(agreements_) / count};
}

}  // namespace nybble::quantizer
