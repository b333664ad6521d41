#include <algorithm>
#include <cmath>

#include "conformance/case.h"
#include "core/error.h"
#include "graph/ops/recurrent.h"

namespace nybble::test {
namespace {

using Rule = RecurrentOp::Rule;

// Keeps q . k away from 0, where the norm would magnify any rounding of q and k without bound.
constexpr float kInputMean = 0.6F;
constexpr int32_t kZeros = -1;
constexpr int32_t kInvalidSlot = 1 << 20;

struct Turn {
  int32_t rows = 0;
  int32_t from = kInvalidSlot;
  int32_t to = kInvalidSlot;
};

struct Move {
  std::vector<Turn> turns;
  int32_t padding = 0;
};

using Scenario = std::vector<Move>;

// Sequences start, go on in place, and branch from slot 0 while it is a snapshot.
Scenario mixed_steps() {
  return {{.turns = {{37, kZeros, 0}, {1, kZeros, 3}, {}, {16, kZeros, 1}}},
          {.turns = {{1, 0, 2}, {1, 3, 3}, {}, {1, 1, 1}}, .padding = 1},
          {.turns = {{2, 0, 4}, {33, 3, 3}, {5, 0, 5}, {}}, .padding = 9},
          {.turns = {{1, 4, 4}, {1, 3, 3}, {1, 5, 0}, {1, 2, 2}, {2, kZeros, 1}}},
          {.turns = {{3, 0, 0}, {17, 1, 1}}}};
}

void fill_batch(std::span<const Tensor> inputs, const Move& move) {
  const Tensor& x = inputs.front();
  const auto row_sequences = ints(inputs[inputs.size() - 3]);
  const auto spans = ints(inputs[inputs.size() - 2]);
  const auto slots = ints(inputs.back());
  for (float& value : floats(x)) value += kInputMean;
  std::ranges::fill(floats(x).last(move.padding * x.shape[1]), NAN);
  std::ranges::fill(row_sequences, -1);
  int32_t row = 0;
  for (size_t i = 0; i < move.turns.size(); ++i) {
    const Turn& turn = move.turns[i];
    spans[2 * i] = row;
    spans[2 * i + 1] = turn.rows;
    slots[2 * i] = turn.from;
    slots[2 * i + 1] = turn.to;
    std::fill_n(row_sequences.begin() + row, turn.rows, static_cast<int32_t>(i));
    row += turn.rows;
  }
}

struct Spec {
  std::string name = "mixed steps";
  RecurrentOp op;
  bool rates_apart = false;
  float log_rate = -3;  // The default keeps a state alive for dozens of rows.
  Scenario scenario = mixed_steps();
};

void add(Cases& cases, DType dtype, const Spec& spec) {
  const RecurrentOp& op = spec.op;
  Case test{.name = text("{}, {} heads of {} x {} in {} groups, {}",
                         op.is_delta() ? "gated delta" : "Mamba-2", op.heads, op.value_size,
                         op.key_size, op.groups, spec.name),
            .tolerance = dtype == DType::f32 ? rounding_tolerance(dtype) : kRecurrentTolerance};
  for (const Move& move : spec.scenario) {
    int64_t rows = move.padding;
    for (const Turn& turn : move.turns) {
      rows += turn.rows;
      if (turn.rows > 0) test.state_units = std::max<int64_t>(test.state_units, turn.to + 1);
    }
    test.steps.push_back(
        {{rows, std::ssize(move.turns)}, [=](auto inputs) { fill_batch(inputs, move); }});
  }

  GraphBuilder b;
  const Dim tokens = b.symbol("tokens");
  const Dim sequences = b.symbol("sequences");
  const auto vector = [&](const char* name, int64_t count, float mean, bool present = true) {
    return present ? b.weight(test.weights->add_vectors(name, 1, count, mean)) : kAbsent;
  };
  const int64_t width = op.values() + op.channels() + (spec.rates_apart ? 0 : op.rates());
  b.node(op,
         {b.input("x", dtype, {tokens, {width}}),
          spec.rates_apart ? b.input("rates", DType::f32, {tokens, {op.rates()}}) : kAbsent,
          b.input("row_sequences", DType::i32, {tokens}),
          b.input("spans", DType::i32, {sequences, {2}}),
          b.input("slots", DType::i32, {sequences, {2}})},
         {vector("filters", int64_t{op.channels()} * kConvolutionTaps, 1.0F / kConvolutionTaps),
          vector("filter_bias", op.channels(), 0, !spec.rates_apart),
          vector("step_bias", op.heads, 0), vector("log_rate", op.heads, spec.log_rate),
          vector("skip", op.heads, 1, !op.is_delta()), vector("gain", op.gain_size(), 1)});
  add_case(cases, std::move(test), b);
}

void add_rule(Cases& cases, DType dtype, Rule rule) {
  const auto shape = [&](int32_t heads, int32_t groups, int32_t key_size, int32_t value_size) {
    return RecurrentOp{rule, heads, groups, key_size, value_size};
  };
  // The groups of the published models, then sizes that fill no tile.
  for (const RecurrentOp& op :
       {shape(16, 2, 128, 64), shape(16, 1, 128, 64), shape(4, 2, 128, 128), shape(3, 1, 128, 128),
        shape(2, 2, 128, 128), shape(3, 3, 20, 72), shape(40, 2, 16, 8)}) {
    add(cases, dtype, {.op = op, .rates_apart = op.is_delta()});
  }
  const RecurrentOp small = shape(4, 2, 32, 32);
  RecurrentOp damped = small;
  damped.norm_epsilon = 0.5F;
  add(cases, dtype, {.name = "a large epsilon", .op = damped, .rates_apart = !small.is_delta()});
  add(cases, dtype, {.name = "states that vanish at once", .op = small, .log_rate = 5});
  add(cases, dtype,
      {.name = "a long memory",
       .op = small,
       .log_rate = -8,
       .scenario = {{{{700, kZeros, 0}}}, {{{1, 0, 0}}}, {{{64, 0, 1}}}, {{{1, 1, 1}}}}});
  add(cases, dtype,
      {.name = "only padding", .op = small, .scenario = {{.turns = {{}, {}}, .padding = 3}}});

  Move ragged;
  Move decode{.padding = 10};
  for (int32_t i = 0; i < 300; ++i) {
    ragged.turns.push_back({1 + i * i % 19, kZeros, i});
    decode.turns.push_back({1, i, i});
  }
  add(cases, dtype,
      {.name = "many sequences", .op = shape(2, 1, 16, 16), .scenario = {ragged, decode, decode}});
}

}  // namespace

void add_recurrent_cases(Cases& cases, DType dtype) {
  add_rule(cases, dtype, Rule::mamba2);
  add_rule(cases, dtype, Rule::gated_delta);
}

}  // namespace nybble::test
