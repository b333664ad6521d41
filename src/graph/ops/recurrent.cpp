#include "graph/ops/recurrent.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/activation.h"
#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

constexpr int32_t kMostOfEach = 1 << 13;  // So that a row's width fits in 32 bits.

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<RecurrentOp>();
  require(op.rule == RecurrentOp::Rule::mamba2 || op.is_delta(), "rule: found the unknown {}",
          static_cast<int>(op.rule));
  for (const int32_t size : {op.heads, op.groups, op.key_size, op.value_size}) {
    require(size > 0 && size <= kMostOfEach,
            "expected heads, groups, key_size and value_size from 1 to {}, found {}", kMostOfEach,
            size);
  }
  require(op.heads % op.groups == 0, "expected heads to be a multiple of groups, found {} and {}",
          op.heads, op.groups);
  check_epsilon(op.norm_epsilon);

  const Dim tokens = node.shape(RecurrentOp::kX, 2)[0];
  const Dim sequences = node.shape(RecurrentOp::kSpans, 2)[0];
  const int32_t own_rates = node.has_input(RecurrentOp::kRates) ? 0 : op.rates();
  node.expect_shape(RecurrentOp::kX, {tokens, {op.values() + op.channels() + own_rates}});
  node.expect_shape(RecurrentOp::kRates, {tokens, {op.rates()}});
  node.expect_shape(RecurrentOp::kRowSequences, {tokens});
  node.expect_shape(RecurrentOp::kSpans, {sequences, {2}});
  node.expect_shape(RecurrentOp::kSlots, {sequences, {2}});

  require((node.weight(RecurrentOp::kSkip) == nullptr) == op.is_delta(),
          "skip: expected it for Mamba-2, and only there");
  node.expect_values(RecurrentOp::kFilters, int64_t{op.channels()} * kConvolutionTaps);
  node.expect_values(RecurrentOp::kFilterBias, op.channels());
  node.expect_values(RecurrentOp::kStepBias, op.heads);
  node.expect_values(RecurrentOp::kLogRate, op.heads);
  node.expect_values(RecurrentOp::kSkip, op.heads);
  node.expect_values(RecurrentOp::kGain, op.gain_size());
  return {{node.input(RecurrentOp::kX).dtype, {tokens, {op.values()}}}};
}

StateNeed state(const Node& node) {
  return {.kind = StateKind::fixed,
          .unit_bytes = node.as<RecurrentOp>().slot_count() * size_of(DType::f32)};
}

void set_length(std::span<float> x, float length) {
  const float squares = std::inner_product(x.begin(), x.end(), x.begin(), kKeyLengthEpsilon);
  for (float& value : x) value *= length / std::sqrt(squares);
}

// One sequence's slot, as [head, value, key] and then [row, channel].
class Reference {
 public:
  Reference(const ReferenceArgs& args, float* slot)
      : args_(args), op_(args.node.as<RecurrentOp>()), slot_(slot) {}

  void take(int64_t row) const {
    const float* x = args_.input(RecurrentOp::kX) + row * args_.width(RecurrentOp::kX);
    const float* rates = args_.inputs[RecurrentOp::kRates]
                             ? args_.input(RecurrentOp::kRates) + row * op_.rates()
                             : x + op_.values() + op_.channels();
    std::vector<float> channels = convolve(x + op_.values());
    for (int32_t first = 0; first < op_.keys() && op_.is_delta(); first += op_.key_size) {
      set_length({&channels[op_.first_key() + first], size_t(op_.key_size)}, 1);
      set_length({&channels[op_.first_query() + first], size_t(op_.key_size)},
                 1 / std::sqrt(static_cast<float>(op_.key_size)));
    }
    float* y = args_.output() + row * op_.values();
    for (int32_t head = 0; head < op_.heads; ++head) advance(head, channels.data(), rates, y);
    gate_and_normalize(x, y);
  }

 private:
  std::vector<float> convolve(const float* x) const {
    float* history = slot_ + op_.state_count();
    std::vector<float> window(history, slot_ + op_.state_count() + history_count());
    window.insert(window.end(), x, x + op_.channels());
    std::copy_n(window.begin() + op_.channels(), history_count(), history);

    const float* filters = args_.weight(RecurrentOp::kFilters);
    const float* bias = args_.weight(RecurrentOp::kFilterBias);
    std::vector<float> channels(op_.channels());
    for (int64_t i = 0; i < op_.channels(); ++i) {
      float sum = bias != nullptr ? bias[i] : 0;
      for (int64_t tap = 0; tap < kConvolutionTaps; ++tap) {
        sum += filters[i * kConvolutionTaps + tap] * window[tap * op_.channels() + i];
      }
      channels[i] = activate(Activation::silu, sum);
    }
    return channels;
  }

  void advance(int32_t head, const float* channels, const float* rates, float* y) const {
    const int32_t group = head / op_.group_heads();
    const float* q = channels + (op_.first_query() + group * op_.key_size);
    const float* k = channels + (op_.first_key() + group * op_.key_size);
    const double a =
        rates[op_.rates() - op_.heads + head] + args_.weight(RecurrentOp::kStepBias)[head];
    const auto dt = static_cast<float>(std::log1p(std::exp(a)));
    const float decay = std::exp(-std::exp(args_.weight(RecurrentOp::kLogRate)[head]) * dt);
    for (int32_t i = head * op_.value_size; i < (head + 1) * op_.value_size; ++i) {
      const std::span s(slot_ + int64_t{i} * op_.key_size, op_.key_size);
      const auto times = [&](const float* x) {
        return std::inner_product(s.begin(), s.end(), x, 0.0F);
      };
      const float v = channels[op_.first_value() + i];
      for (float& element : s) element *= decay;
      const float change = op_.is_delta() ? times_sigmoid(v - times(k), rates[head]) : dt * v;
      for (size_t j = 0; j < s.size(); ++j) s[j] += change * k[j];
      y[i] = times(q) + (op_.is_delta() ? 0 : args_.weight(RecurrentOp::kSkip)[head] * v);
    }
  }

  void gate_and_normalize(const float* z, float* y) const {
    const auto gate = [&] {
      for (int32_t i = 0; i < op_.values(); ++i) y[i] *= activate(Activation::silu, z[i]);
    };
    if (!op_.is_delta()) gate();
    for (int32_t first = 0; first < op_.values(); first += op_.norm_size()) {
      normalize_row({y + first, size_t(op_.norm_size())},
                    args_.weight(RecurrentOp::kGain) + first % op_.gain_size(), op_.norm_epsilon);
    }
    if (op_.is_delta()) gate();
  }

  int64_t history_count() const { return int64_t{kHistoryRows} * op_.channels(); }

  const ReferenceArgs& args_;
  RecurrentOp op_;
  float* slot_;
};

void reference(const ReferenceArgs& args) {
  const int64_t count = args.node.as<RecurrentOp>().slot_count();
  auto* pool = static_cast<float*>(args.state);
  std::fill_n(args.output(), args.outputs[0].count(), 0.0F);
  for (int64_t sequence = 0; sequence < args.rows(RecurrentOp::kSpans); ++sequence) {
    const int32_t* span = args.input<int32_t>(RecurrentOp::kSpans) + 2 * sequence;
    const int32_t* slots = args.input<int32_t>(RecurrentOp::kSlots) + 2 * sequence;
    if (span[1] == 0) continue;
    std::vector<float> slot(count);
    if (slots[0] >= 0) std::copy_n(pool + slots[0] * count, count, slot.begin());
    const Reference recurrence(args, slot.data());
    for (int64_t row = span[0]; row < span[0] + span[1]; ++row) recurrence.take(row);
    std::ranges::copy(slot, pool + slots[1] * count);
  }
}

}  // namespace

OpDefinition define_recurrent() {
  return {.name = RecurrentOp::kName,
          .inputs = {{"x"},
                     {"rates", InputKind::f32, true},
                     {"row_sequences", InputKind::i32},
                     {"spans", InputKind::i32},
                     {"slots", InputKind::i32}},
          .weights = {{"filters", false},
                      {"filter bias"},
                      {"step bias", false},
                      {"log rate", false},
                      {"skip"},
                      {"gain", false}},
          .infer = infer,
          .reference = reference,
          .state = state};
}

}  // namespace nybble
