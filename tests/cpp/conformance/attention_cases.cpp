#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "conformance/case.h"
#include "core/error.h"
#include "core/numeric.h"

namespace nybble::test {
namespace {

constexpr int32_t kInvalidPage = 1 << 20;

// What one step does to each sequence.
struct Move {
  std::vector<int32_t> rows;
  int32_t padding = 0;
  int32_t dropped = 0;  // Tokens that every sequence loses first.
};

using Scenario = std::vector<Move>;

// Places the rows of `move` after the tokens that each sequence holds already.
void fill_batch(std::span<const Tensor> inputs, const Move& move, std::span<const int32_t> lengths,
                std::span<const int32_t> pages) {
  const Tensor& qkv = inputs[AttentionOp::kQkv];
  const Tensor& table = inputs[AttentionOp::kPageTable];
  std::ranges::fill(floats(qkv).last(move.padding * qkv.shape[1]), NAN);
  std::ranges::fill(ints(inputs[AttentionOp::kRowSequences]), -1);
  std::ranges::fill(ints(table), kInvalidPage);
  int32_t row = 0;
  for (int32_t sequence = 0; sequence < std::ssize(move.rows); ++sequence) {
    const int32_t count = move.rows[sequence];
    ints(inputs[AttentionOp::kSpans])[2 * sequence] = row;
    ints(inputs[AttentionOp::kSpans])[2 * sequence + 1] = count;
    for (int32_t position = lengths[sequence]; position < lengths[sequence] + count; ++position) {
      ints(inputs[AttentionOp::kPositions])[row] = position;
      ints(inputs[AttentionOp::kRowSequences])[row++] = sequence;
    }
    const int64_t first = sequence * table.shape[1];
    const int64_t used = count == 0 ? 0 : ceil_div(lengths[sequence] + count, kPageTokens);
    std::copy_n(pages.begin() + first, used, ints(table).begin() + first);
  }
}

void add_steps(Case& test, const Scenario& scenario) {
  const auto sequences = std::ssize(scenario.front().rows);
  int64_t longest = 0;
  for (const Move& move : scenario) longest += std::ranges::max(move.rows);
  const int64_t table_width = longest / kPageTokens + 2;
  test.state_units = sequences * table_width;
  std::vector<int32_t> pages(test.state_units);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(1));

  std::vector<int32_t> lengths(sequences);
  for (const Move& move : scenario) {
    for (int32_t& length : lengths) length = std::max(0, length - move.dropped);
    const int64_t tokens = std::reduce(move.rows.begin(), move.rows.end(), move.padding);
    test.steps.push_back({{tokens, sequences, table_width},
                          [=](auto inputs) { fill_batch(inputs, move, lengths, pages); }});
    std::ranges::transform(lengths, move.rows, lengths.begin(), std::plus{});
  }
}

struct Spec {
  std::string name;
  AttentionOp op;
  bool norm = false;
  int64_t frequencies = 0;
  bool sinks = false;
  Scenario scenario = {{.rows = {70, 1, 0, 19}},
                       {.rows = {1, 1, 0, 1}, .padding = 1},
                       {.rows = {1, 65, 5, 0}, .padding = 9},
                       {.rows = {1, 1, 1, 1}}};
};

Case& add(Cases& cases, DType dtype, Spec spec) {
  AttentionOp& op = spec.op;
  op.scale = 1.5F / std::sqrt(static_cast<float>(op.head_size));
  Case test{.name = text("{} over {} heads of {}, window {}, {}norm, {} frequencies, {}", op.heads,
                         op.kv_heads, op.head_size, op.window, spec.norm ? "" : "no ",
                         spec.frequencies, spec.name),
            .tolerance = kAttentionTolerance};
  add_steps(test, spec.scenario);

  GraphBuilder b;
  const Dim tokens = b.symbol("tokens");
  const Dim sequences = b.symbol("sequences");
  const auto gain = [&](const char* name) {
    return spec.norm ? b.weight(test.weights->add_vectors(name, 1, op.head_size, 1)) : kAbsent;
  };
  b.node(
      op,
      {b.input("qkv", dtype, {tokens, {(op.heads + op.cached_heads()) * op.head_size}}),
       b.input("positions", DType::i32, {tokens}), b.input("row_sequences", DType::i32, {tokens}),
       b.input("spans", DType::i32, {sequences, {2}}),
       b.input("page_table", DType::i32, {sequences, b.symbol("pages")})},
      {gain("query_gain"), gain("key_gain"),
       spec.frequencies > 0
           ? b.weight(test.weights->add_frequencies("frequencies", spec.frequencies))
           : kAbsent,
       spec.sinks ? b.weight(test.weights->add_vectors("sinks", 1, op.heads, 3)) : kAbsent});
  return add_case(cases, std::move(test), b);
}

AttentionOp shape(int32_t heads, int32_t kv_heads, int32_t head_size, int32_t window = 0) {
  return {.heads = heads, .kv_heads = kv_heads, .head_size = head_size, .window = window};
}

AttentionOp with_fp8_cache(AttentionOp op) {
  op.fp8_cache = true;
  op.key_scale = 0.05F;
  op.value_scale = op.keys_are_values ? op.key_scale : 0.008F;  // A few values saturate.
  return op;
}

void add_shapes(Cases& cases, DType dtype) {
  for (const int32_t head_size : {32, 64, 72, 80, 96, 128, 256}) {
    add(cases, dtype, {.name = "mixed steps", .op = shape(4, 2, head_size)});
    add(cases, dtype,
        {.name = "mixed steps",
         .op = shape(4, 2, head_size),
         .norm = true,
         .frequencies = head_size / 2});
  }
  for (const int32_t group : {1, 3, 4, 5, 7, 8, 12, 16, 35}) {
    add(cases, dtype, {.name = "mixed steps", .op = shape(2 * group, 2, 64), .frequencies = 32});
  }
  AttentionOp op = shape(3, 1, 64);
  op.norm_epsilon = 0.5F;
  add(cases, dtype, {.name = "a large epsilon", .op = op, .norm = true});
  for (const bool pairs : {false, true}) {
    op.rope = {.pairs = pairs, .gain = 1.2F};
    for (const int64_t frequencies : {12, 32}) {
      add(cases, dtype,
          {.name = pairs ? "pairs turn" : "halves turn", .op = op, .frequencies = frequencies});
    }
  }
}

void add_scenarios(Cases& cases, DType dtype) {
  const Scenario long_contexts{{.rows = {512, 3}},
                               {.rows = {511, 0}},
                               {.rows = {1, 1}},
                               {.rows = {1, 1}},
                               {.rows = {150, 60}},
                               {.rows = {1, 1}},
                               {.rows = {1, 0}, .padding = 1}};
  for (const int32_t window : {0, 1, 40, 128, 300}) {
    add(cases, dtype,
        {.name = "chunked prefill of a long context",
         .op = shape(4, 1, 128, window),
         .norm = true,
         .frequencies = 64,
         .scenario = long_contexts});
  }
  add(cases, dtype,
      {.name = "one stream",
       .op = shape(32, 4, 128),
       .norm = true,
       .frequencies = 64,
       .scenario = {{{1}}, {{1}}, {{61}}, {{1}}, {{1}}, {{200}}, {{1}}, {{1}}}});
  for (const AttentionOp& op : {shape(64, 8, 64), with_fp8_cache(shape(64, 4, 80))}) {
    add(cases, dtype,
        {.name = op.fp8_cache ? "more tiles than processors, FP8" : "more tiles than processors",
         .op = op,
         .scenario = {{.rows = {170, 140, 0, 30}}}});
  }
  add(cases, dtype,
      {.name = "a very long context",
       .op = shape(1, 1, 32),
       .frequencies = 16,
       .scenario = {{{4200}}, {{1}}, {{3}}}});
  add(cases, dtype,
      {.name = "tokens dropped and written again",
       .op = shape(4, 2, 64),
       .frequencies = 32,
       .scenario = {{.rows = {62, 130}},
                    {.rows = {4, 4}},
                    {.rows = {1, 1}, .dropped = 3},
                    {.rows = {2, 3}, .dropped = 10},
                    {.rows = {1, 1}}}});
  add(cases, dtype,
      {.name = "nothing to do",
       .op = shape(2, 2, 64),
       .scenario = {{.rows = {0, 0}}, {.rows = {0, 0}, .padding = 2}}});

  Move ragged{.rows = std::vector<int32_t>(70)};
  std::iota(ragged.rows.begin(), ragged.rows.end(), 0);
  const Move decode{.rows = std::vector<int32_t>(70, 1), .padding = 10};
  add(cases, dtype,
      {.name = "many sequences",
       .op = shape(4, 2, 32),
       .frequencies = 16,
       .scenario = {ragged, decode, decode}});
}

void add_variants(Cases& cases, DType dtype) {
  const Scenario longer{{.rows = {300, 3}}, {.rows = {1, 1}}, {.rows = {2, 0}, .padding = 1}};
  for (const int32_t window : {0, 20}) {
    add(cases, dtype, {.name = "sinks", .op = shape(10, 2, 64, window), .sinks = true});
    for (const int32_t chunk : {1, 35, 128}) {
      AttentionOp op = shape(5, 1, 64, window);
      op.chunk = chunk;
      add(cases, dtype, {.name = text("chunks of {}", chunk), .op = op, .scenario = longer});
    }
  }
  AttentionOp warming = shape(4, 2, 64);
  warming.temperature_step = 24;
  warming.temperature_slope = 0.3F;
  add(cases, dtype, {.name = "a temperature", .op = warming});

  // A window of 1 passes the values through exactly, so that no rounding tips the other way.
  const Scenario few_and_many{{.rows = {1}}, {.rows = {150}, .padding = 1}};
  for (const Format format : {Format::nvfp4, Format::fp8}) {
    for (AttentionOp op : {shape(6, 2, 48, 1), shape(3, 3, 128, 1)}) {
      op.output_format = format;
      op.output_amax = 2.5F;
      add(cases, dtype,
          {.name = text("output in {}", to_string(format)), .op = op, .scenario = few_and_many});
    }
  }

  for (const int32_t head_size : {32, 72, 128, 256}) {
    add(cases, dtype,
        {.name = "FP8",
         .op = with_fp8_cache(shape(18, 2, head_size)),
         .norm = true,
         .frequencies = 16});
  }
  add(cases, dtype,
      {.name = "FP8 and sinks",
       .op = with_fp8_cache(shape(4, 1, 64, 150)),
       .sinks = true,
       .scenario = longer});

  for (AttentionOp op : {shape(18, 1, 576), shape(6, 2, 80)}) {
    op.keys_are_values = true;
    op.rope.pairs = true;
    add(cases, dtype, {.name = "latent", .op = op, .frequencies = 32});
    op.heads = 2;
    add(cases, dtype,
        {.name = "latent in FP8", .op = with_fp8_cache(op), .sinks = true, .scenario = longer});
  }
}

// One key draws about half of the last query's weight, among copies of one page.
void add_needle(Cases& cases, DType dtype, int32_t keys) {
  constexpr int32_t kSize = 64;
  constexpr int32_t kNeedle = kPageTokens + 5;
  const int32_t pages = keys / kPageTokens;
  Case& test = add(cases, dtype,
                   {.name = text("one of {} FP8 keys has the answer", keys),
                    .op = with_fp8_cache(shape(1, 1, kSize)),
                    .scenario = {{{2 * kPageTokens}}}});
  test.state_units = 3;
  test.steps[0].edit = [](auto inputs) {
    fill_batch(inputs, {{2 * kPageTokens}}, std::array{0}, std::array{0, 1});
    std::ranges::fill(floats(inputs[AttentionOp::kQkv]).subspan((3 * kNeedle + 1) * kSize, kSize),
                      2);
  };
  test.steps.push_back({{1, 1, pages + 1}, [=](auto inputs) {
                          std::vector<int32_t> table(pages + 1);
                          table[pages / 3] = 1;
                          table.back() = 2;
                          fill_batch(inputs, {{1}}, std::array{keys}, table);
                          std::ranges::fill(floats(inputs[AttentionOp::kQkv]).first(kSize), 0.5F);
                        }});
}

void add_head_linear_cases(Cases& cases, DType dtype) {
  struct Sizes {
    int64_t heads, width, rows, columns;
    bool transposed;
  };
  for (const auto& [heads, width, rows, columns, transposed] :
       {Sizes{2, 576, 128, 512, false}, Sizes{2, 128, 128, 512, true},
        Sizes{3, 140, 35, 131, false}, Sizes{3, 140, 131, 35, true}}) {
    Case test{.name = text("{} heads of {} by [{}, {}]", heads, width, rows, columns),
              .tolerance = rounding_tolerance(dtype),
              .steps = steps_at({0, 1, 9, 70})};
    GraphBuilder b;
    const Weight matrices =
        test.weights->add({"matrices", heads, rows, columns}, encoding_of(Format::fp8_block));
    b.head_linear(b.input("x", dtype, {b.symbol("tokens"), {heads}, {width}}), b.weight(matrices),
                  transposed);
    add_case(cases, std::move(test), b);
  }
}

}  // namespace

void add_attention_cases(Cases& cases, DType dtype) {
  add_shapes(cases, dtype);
  add_scenarios(cases, dtype);
  add_variants(cases, dtype);
  for (const int32_t keys : {4096, 131072}) add_needle(cases, dtype, keys);
  add_head_linear_cases(cases, dtype);
}

}  // namespace nybble::test
