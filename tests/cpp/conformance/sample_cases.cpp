#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "conformance/case.h"
#include "core/error.h"
#include "graph/ops/adjust_logits.h"
#include "graph/ops/definitions.h"
#include "graph/ops/logprobs.h"

namespace nybble::test {
namespace {

constexpr double kDrawTolerance = 1e-4;

constexpr std::array<SampleSettings, 12> kSettings{{
    {.temperature = 0},
    {.temperature = 1},
    {.temperature = 0.7F, .top_k = 40},
    {.temperature = 1, .top_p = 0.9F},
    {.temperature = 1.3F, .min_p = 0.05F},
    {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F, .min_p = 0.01F},
    {.temperature = 1, .top_k = 1},
    {.temperature = 2, .top_k = 5000, .top_p = 0.63F},
    {.temperature = 1, .top_k = 1e6F},
    {.temperature = 1, .top_p = 1e-6F},
    {.temperature = 1e-4F},
    {.temperature = 0, .top_k = 5, .top_p = 0.5F},
}};

std::span<float> row_of(const Tensor& logits, int64_t row) {
  return floats(logits).subspan(row * logits.shape[1], logits.shape[1]);
}

// The token must be one that the filters keep, and its stretch of the running share must hold the
// draw. Rounding moves the ends of that stretch, so the reference's own token is not required.
std::string judge(std::span<const Tensor> inputs, const Tensor& tokens) {
  for (int64_t row = 0; row < tokens.count(); ++row) {
    const SampleSettings& settings = inputs[SampleOp::kSettings].as<SampleSettings>()[row];
    const std::vector<double> shares =
        sampling_shares(row_of(inputs[SampleOp::kLogits], row), settings);
    const int32_t token = ints(tokens)[row];
    const std::string found =
        text("row {} (temperature {}, top_k {}, top_p {}, min_p {}) gave {}", row,
             settings.temperature, settings.top_k, settings.top_p, settings.min_p, token);
    if (token == -1 && std::ranges::max(shares) == 0) continue;
    if (token < 0 || token >= std::ssize(shares) || shares[token] == 0) {
      return found + ", which is not kept";
    }
    const double before = std::reduce(shares.begin(), shares.begin() + token);
    if (settings.draw < before - kDrawTolerance ||
        settings.draw > before + shares[token] + kDrawTolerance) {
      return text("{}, which spans {} to {}, for a draw of {}", found, before,
                  before + shares[token], settings.draw);
    }
  }
  return {};
}

using RowEdit = void (*)(std::span<float> logits, int64_t row);

void add(Cases& cases, const char* name, int64_t vocabulary, const std::vector<int64_t>& rows,
         RowEdit edit) {
  const auto fill = [=](std::span<const Tensor> inputs) {
    const Tensor& logits = inputs[SampleOp::kLogits];
    std::mt19937 random(vocabulary);
    for (int64_t row = 0; row < logits.shape[0]; ++row) {
      edit(row_of(logits, row), row);
      SampleSettings& settings = inputs[SampleOp::kSettings].as<SampleSettings>()[row];
      settings = kSettings.at((row + logits.shape[0]) % kSettings.size());
      settings.draw = static_cast<float>(random() >> 8) * 0x1p-24F;
      if (row % 7 == 5) settings.draw = 0;
      if (row % 7 == 6) settings.draw = std::nextafter(1.0F, 0.0F);
    }
  };
  GraphBuilder b;
  const ValueId logits = b.input("logits", DType::f32, {b.symbol("rows"), {vocabulary}});
  b.sample(logits, b.input("settings", DType::f32, {b.symbol("rows"), {5}}));
  add_case(cases,
           {.name = text("{} logits, {}", vocabulary, name),
            .steps = steps_at(rows, fill),
            .judge = judge},
           b);
}

void spread(std::span<float> logits, int64_t /*row*/) {
  for (float& logit : logits) logit *= 4;
}

void tie(std::span<float> logits, int64_t /*row*/) {
  for (float& logit : logits) logit = std::min(std::round(2 * logit), 4.0F);
}

void mask(std::span<float> logits, int64_t row) {
  for (int64_t i = 0; i < std::ssize(logits); ++i) {
    logits[i] = (i + row) % 50 == 7 ? logits[i] - 300 : -INFINITY;
  }
}

void damage(std::span<float> logits, int64_t row) {
  if (row % 5 == 0) logits[row * 31 % logits.size()] = NAN;
  if (row % 5 == 1) logits.back() = INFINITY;
  if (row % 5 == 2) std::ranges::fill(logits, -INFINITY);
}

void add_logprobs(Cases& cases, const char* name, int64_t vocabulary, RowEdit edit) {
  const auto fill = [=](std::span<const Tensor> inputs) {
    constexpr std::array kCounts{20, 0, 1, -1, 5, 20, 30};
    std::mt19937 random(vocabulary);
    for (int64_t row = 0; row < inputs[LogprobsOp::kTokens].count(); ++row) {
      edit(row_of(inputs[LogprobsOp::kLogits], row), row);
      ints(inputs[LogprobsOp::kCounts])[row] = kCounts.at(row % kCounts.size());
      ints(inputs[LogprobsOp::kTokens])[row] =
          row == 7 ? -1 : static_cast<int32_t>(random() % vocabulary);
    }
  };
  GraphBuilder b;
  const Dim rows = b.symbol("rows");
  b.node(LogprobsOp{},
         {b.input("logits", DType::f32, {rows, {vocabulary}}),
          b.input("tokens", DType::i32, {rows}), b.input("counts", DType::i32, {rows})});
  add_case(cases,
           {.name = text("{} logits, {}", vocabulary, name),
            .tolerance = rounding_tolerance(DType::f32),
            .steps = steps_at({0, 1, vocabulary > 10000 ? 3 : 15}, fill)},
           b);
}

// The usual comparison cannot subtract infinities.
std::string judge_adjusted(const Case& test, std::span<const Tensor> inputs, const Tensor& found) {
  ReferenceArgs args{.node = test.node(),
                     .inputs = {inputs.begin(), inputs.end()},
                     .outputs = {Tensor::empty(DType::f32, found.shape)}};
  find_op(AdjustLogitsOp::kName).reference(args);
  for (int64_t i = 0; i < found.count(); ++i) {
    const float a = floats(found)[i];
    const float b = args.output()[i];
    if (a == b || (std::isnan(a) && std::isnan(b)) ||
        (std::isfinite(b) && std::abs(a - b) <= 1e-5F * (1 + std::abs(b)))) {
      continue;
    }
    return text("element {} is {}, expected {}", i, a, b);
  }
  return {};
}

void add_adjust_logits(Cases& cases, int32_t vocabulary) {
  const int32_t row_edits = (vocabulary + 6) / 7;
  const auto fill = [=](std::span<const Tensor> inputs) {
    std::mt19937 random(vocabulary);
    const auto below = [&](int32_t end) { return static_cast<int32_t>(random() % end); };
    for (int32_t& word : ints(inputs[AdjustLogitsOp::kMasks]))
      word = static_cast<int32_t>(random());
    for (int32_t i = 0; i < 2 * row_edits; ++i) {
      inputs[AdjustLogitsOp::kEdits].as<LogitEdit>()[i] = {
          .token = vocabulary - 1 - i % row_edits * 7,
          .uses = below(5) - 1,
          .bias = i % 11 == 5 ? -INFINITY : static_cast<float>(below(5) - 2)};
    }
    for (int32_t row = 0; row < inputs[AdjustLogitsOp::kNewest].count(); ++row) {
      if (row % 4 == 3) damage(row_of(inputs[AdjustLogitsOp::kLogits], row), row);
      inputs[AdjustLogitsOp::kSettings].as<AdjustSettings>()[row] = {
          .penalties = {.repetition = 1.3F, .presence = 0.5F, .frequency = -0.25F},
          .first_edit = row % 2 * row_edits,
          .edits = row % 5 == 4 ? 0 : row_edits,
          .mask = row % 3 - 1};
      const std::array newest{vocabulary - 1, below(vocabulary), vocabulary, -1};
      ints(inputs[AdjustLogitsOp::kNewest])[row] = newest.at(row % newest.size());
    }
  };
  GraphBuilder b;
  const Dim rows = b.symbol("rows");
  b.node(AdjustLogitsOp{},
         {b.input("logits", DType::f32, {rows, {vocabulary}}),
          b.input("settings", DType::i32, {rows, {6}}), b.input("newest", DType::i32, {rows}),
          b.input("edits", DType::i32, {{int64_t{2} * row_edits}, {3}}),
          b.input("masks", DType::i32, {{2}, {mask_words(vocabulary)}})});
  Case& test = add_case(
      cases, {.name = text("{} logits", vocabulary), .steps = steps_at({0, 1, 16}, fill)}, b);
  test.judge = std::bind_front(judge_adjusted, test);
}

}  // namespace

void add_sample_cases(Cases& cases) {
  for (const int64_t vocabulary : {1, 7, 1000, 4099}) {
    add(cases, "random", vocabulary, {0, 1, 84}, spread);
  }
  add(cases, "random", 49152, {1, 12}, spread);
  add(cases, "random", 151936, {1, 12}, spread);
  add(cases, "many ties", 3001, {36}, tie);
  add(cases, "mostly masked", 3001, {84}, mask);
  add(cases, "not finite", 3001, {60}, damage);

  for (const int32_t vocabulary : {1, 7, 4099, 50001}) {
    add_logprobs(cases, "random", vocabulary, spread);
    add_adjust_logits(cases, vocabulary);
  }
  add_logprobs(cases, "many ties", 3001, tie);
  add_logprobs(cases, "not finite", 3001, damage);
}

}  // namespace nybble::test
