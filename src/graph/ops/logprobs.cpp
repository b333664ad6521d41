#include "graph/ops/logprobs.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

constexpr int64_t kColumns = LogprobsOp::kColumns;

std::vector<ValueType> infer(const Signature& node) {
  const Dim rows = node.shape(LogprobsOp::kLogits, 2)[0];
  node.width(LogprobsOp::kLogits);
  node.expect_shape(LogprobsOp::kTokens, {rows});
  node.expect_shape(LogprobsOp::kCounts, {rows});
  return {{DType::f32, {rows, {kColumns}}}, {DType::i32, {rows, {kColumns}}}};
}

void score_row(std::span<const float> logits, int32_t token, int64_t count, float* values,
               int32_t* ranked) {
  if (count < 0 || token < 0 || token >= std::ssize(logits)) return;
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);
  if (!std::isfinite(total)) return;
  const auto logprob = [&](int32_t id) { return logits[id] - largest - std::log(total); };

  values[0] = static_cast<float>(logprob(token));
  ranked[0] = 1;
  for (const float logit : logits) ranked[0] += logit > logits[token] ? 1 : 0;
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  for (int64_t i = 0; i < std::min({count, kColumns - 1, std::ssize(logits)}); ++i) {
    values[1 + i] = static_cast<float>(logprob(order[i]));
    ranked[1 + i] = order[i];
  }
}

void reference(const ReferenceArgs& args) {
  const int64_t vocabulary = args.width(LogprobsOp::kLogits);
  std::fill_n(args.output(0), args.outputs[0].count(), 0.0F);
  std::fill_n(args.output<int32_t>(1), args.outputs[1].count(), -1);
  for (int64_t row = 0; row < args.rows(LogprobsOp::kLogits); ++row) {
    score_row(std::span(args.input(LogprobsOp::kLogits) + row * vocabulary, vocabulary),
              args.input<int32_t>(LogprobsOp::kTokens)[row],
              args.input<int32_t>(LogprobsOp::kCounts)[row], args.output(0) + row * kColumns,
              args.output<int32_t>(1) + row * kColumns);
  }
}

}  // namespace

OpDefinition define_logprobs() {
  return {.name = LogprobsOp::kName,
          .inputs = {{"logits", InputKind::f32},
                     {"tokens", InputKind::i32},
                     {"counts", InputKind::i32}},
          .outputs = 2,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
