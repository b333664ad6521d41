#include "api/encoder.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "api/program_file.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/targets.h"
#include "graph/passes/passes.h"
#include "runtime/compiled_graph.h"
#include "support/interpreter.h"
#include "support/on_each_device.h"
#include "support/refusals.h"

namespace nybble::test {
namespace {

namespace fs = std::filesystem;

// A file's name in a folder of its own.
class Scratch {
 public:
  Scratch() { EXPECT_NE(mkdtemp(folder_.data()), nullptr); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { fs::remove_all(folder_); }

  std::string path() const { return folder_ + "/program.safetensors"; }
  int64_t files() const { return std::distance(fs::directory_iterator(folder_), {}); }
  void write(const std::string& bytes) const { std::ofstream(path(), std::ios::binary) << bytes; }
  std::string read() const {
    std::ifstream file(path(), std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string folder_ = fs::temp_directory_path() / "nybble-test-XXXXXX";
};

std::vector<Shape> shapes_of(const std::vector<Tensor>& arrays) {
  std::vector<Shape> shapes(arrays.size());
  std::ranges::transform(arrays, shapes.begin(), &Tensor::shape);
  return shapes;
}

// What the ops' references give for the graph as it was written, without any pass.
Tensor as_written(const Program& program, const std::vector<Tensor>& inputs) {
  const Scratch file;
  program.save(file.path());
  const StoredProgram stored = read_program(file.path());
  return Interpreter(stored.graph, stored.weights)
      .run(sizes_for_inputs(stored.graph, shapes_of(inputs)), inputs)[0];
}

std::vector<Tensor> inputs_for(const EncoderStyle& style, int64_t batch, int64_t tokens) {
  std::vector<Tensor> inputs{
      random_floats({batch, tokens, Encoder::kHeads * style.head_size}, tokens)};
  if (style.masked) {
    const Tensor& mask = inputs.emplace_back(Tensor::zeros(DType::i64, {batch, tokens}));
    for (int64_t i = 0; i < mask.count(); ++i)
      mask.as<int64_t>()[i] = i % tokens <= 3 * i / tokens ? 1 : 0;
  }
  return inputs;
}

std::string ops_of(const Program& program, const std::vector<Tensor>& inputs,
                   const char* target = "cpu") {
  std::string ops;
  for (const OpReport& op : program.explain(shapes_of(inputs), target).ops)
    ops += (ops.empty() ? "" : " ") + op.op;
  return ops;
}

class EncoderTest : public OnEachDevice {
 protected:
  // A GPU rounds to bf16 about ten times in a layer.
  static double tolerance() { return GetParam() == "cpu" ? 2e-5 : 2e-2; }

  static Tensor run(const Program& program, std::vector<Tensor> inputs) {
    for (Tensor& input : inputs) input = Context(GetParam()).upload(input);
    return to_host(program.run(inputs)[0]);
  }

  static void expect_as_written(const Program& program, const std::vector<Tensor>& inputs) {
    EXPECT_LT(error_of(run(program, inputs), as_written(program, inputs)), tolerance());
  }

  // Gives the ops of the encoder, once it has matched at several sizes.
  static std::string checked_ops(const EncoderStyle& style) {
    const Program program = Encoder(style).compile();
    for (const auto& [batch, tokens] : {std::pair{3, 37}, {1, 2}, {2, 1}, {0, 5}}) {
      expect_as_written(program, inputs_for(style, batch, tokens));
    }
    return ops_of(program, inputs_for(style, 3, 37));
  }

  const std::string attention_ = "dense_attention linear rms_norm linear linear rms_norm";
  const std::string layer_ = "rms_norm linear " + attention_;
};
NYBBLE_TEST_ON_EACH_DEVICE(EncoderTest);

TEST_P(EncoderTest, EverySpellingOfALayerBecomesTheSameSevenNodes) {
  for (const Projections projections :
       {Projections::joint, Projections::separate, Projections::sequence_first}) {
    for (const bool spelled_out : {false, true}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(projections) << ", " << spelled_out);
      EXPECT_EQ(
          checked_ops(
              {.projections = projections, .spelled_out = spelled_out, .layer_scale = spelled_out}),
          layer_);
    }
  }
}

TEST_P(EncoderTest, AJointGateNeedsNoCopy) { EXPECT_EQ(checked_ops({.joint_gate = true}), layer_); }

TEST_P(EncoderTest, KeysWithoutABiasKeepALinearOfTheirOwn) {
  EXPECT_EQ(checked_ops({.projections = Projections::separate, .key_bias = false}),
            "rms_norm linear linear " + attention_);
}

TEST_P(EncoderTest, RotationsMoveIntoAttention) {
  for (const Rotary rotary : {Rotary::pairs_after_class_token, Rotary::halves}) {
    for (const Projections projections : {Projections::joint, Projections::separate}) {
      // The tables are cut to the number of tokens, once for all layers.
      std::string ops = checked_ops({.projections = projections, .rotary = rotary, .layers = 2});
      for (int table = 0; table < 2; ++table) ops.erase(ops.find("strided "), 8);
      EXPECT_EQ(ops, layer_ + " linear " + attention_);
    }
  }
}

TEST_P(EncoderTest, AMaskIsMadeOnceAndHidesKeys) {
  for (const bool spelled_out : {false, true}) {
    EXPECT_EQ(checked_ops({.spelled_out = spelled_out, .masked = true}),
              "cast elementwise " + layer_);
  }
}

TEST_P(EncoderTest, WhatOnlyResemblesAPatternKeepsItsMeaning) {
  ProgramBuilder b;
  const Expr x = b.input("x", DType::f32, {2, 2, 8, 8});
  const auto with = [&](Function function, Expr a, float number) {
    return b.elementwise(function, {a, number});
  };
  const auto projected = [&](uint32_t seed) {
    return b.linear(x, {.up = random_floats({8, 8}, seed, 0.4F)});
  };
  const auto rotated = [&](uint32_t table, float sign, int axis) {
    const Expr turned = b.concat(
        {with(Function::multiply, b.slice(x, axis, 4, 4), sign), b.slice(x, axis, 0, 4)}, axis);
    return b.add(b.multiply(x, b.constant(random_floats({8, 8}, table, 0.7F))),
                 b.multiply(turned, b.constant(random_floats({8, 8}, 9, 0.7F))));
  };
  const Expr y = projected(1);
  const Expr of_columns = b.reduce(b.multiply(x, x), Reduction::mean, -2);
  const std::vector<Expr> near_misses{
      with(Function::minimum, with(Function::maximum, projected(2), 0), 1),
      b.multiply(y, b.elementwise(Function::sigmoid, {with(Function::multiply, y, 0.5F)})),
      b.multiply(x, b.elementwise(Function::rsqrt, {with(Function::add, of_columns, 1e-5F)})),
      b.multiply(b.layer_norm(x), b.constant(random_floats({8, 1}, 3))),
      b.matmul(b.reduce(with(Function::multiply, b.matmul(x, y), 0.2F), Reduction::softmax, -2), x),
      b.attention(rotated(4, 1, 3), rotated(4, 1, 3), x),
      b.attention(rotated(4, -1, 2), rotated(4, -1, 2), x),
      b.attention(rotated(4, -1, 3), rotated(5, -1, 3), x),
      b.attention(rotated(4, -1, 3), x, x),
  };
  b.output(b.concat(near_misses, 0));
  expect_as_written(b.compile(), {random_floats({2, 2, 8, 8}, 6)});
}

TEST_P(EncoderTest, AHeadOfAnySizeWorks) {
  checked_ops({.rotary = Rotary::halves, .head_size = 6});
}

TEST_P(EncoderTest, RoundedActivationsStayCloseToTheGraphAsWritten) {
  // A GPU's bf16 moves some values to a neighbouring code, so the measure is the rounding's effect.
  const std::vector<Tensor> inputs = inputs_for({.head_size = 64}, 8, 50);
  for (const Format format : {Format::fp8, Format::nvfp4}) {
    const ProgramOptions options{.quantize = format};
    const Program program = Encoder({.rounding = format, .head_size = 64}).compile(options);
    const Tensor expected = as_written(program, inputs);
    const double effect =
        error_of(as_written(Encoder({.head_size = 64}).compile(options), inputs), expected);
    EXPECT_LT(error_of(run(program, inputs), expected), (GetParam() == "cpu" ? 0.1 : 0.9) * effect);
  }
}

TEST_P(EncoderTest, RepeatedRunsGiveNewArraysOfTheSameBits) {
  const Program program = Encoder({.layers = 4}).compile();
  const Tensor x = Context(GetParam()).upload(inputs_for({}, 2, 9)[0]);
  const Tensor other = Context(GetParam()).upload(random_floats({2, 9, 32}, 1));
  const Tensor first = program.run({x})[0];
  const Tensor replayed = program.run({x})[0];
  EXPECT_GT(error_of(program.run({other})[0], to_host(first)), 0.5);
  EXPECT_EQ(error_of(replayed, to_host(first)), 0);
}

TEST_P(EncoderTest, AConvolutionMatchesItsDefinition) {
  const Tensor image = random_floats({2, 3, 9, 8}, 1);
  const Tensor filters = random_floats({5, 3 * 3 * 2}, 2);
  ProgramBuilder b;
  const Expr x = b.input("x", DType::f32, {b.symbol("batch"), 3, 9, b.symbol("half") * 2});
  b.output(b.convolve(x, {.up = filters},
                      {.size = {3, 2}, .stride = {1, 2}, .padding = {1, 1}, .dilation = {2, 1}}));

  const Tensor expected = Tensor::zeros(DType::f32, {2, 5, 7, 5});
  for (int64_t i = 0; i < expected.count(); ++i) {
    for (int64_t tap = 0; tap < 18; ++tap) {
      const int64_t row = i / 5 % 7 + tap / 2 % 3 * 2 - 1;
      const int64_t column = i % 5 * 2 + tap % 2 - 1;
      if (row < 0 || row >= 9 || column < 0 || column >= 8) continue;
      expected.as<float>()[i] +=
          filters.as<float>()[i / 35 % 5 * 18 + tap] *
          image.as<float>()[((i / 175 * 3 + tap / 6) * 9 + row) * 8 + column];
    }
  }
  EXPECT_LT(error_of(run(b.compile(), {image}), expected), kLinearTolerance);
}

TEST_P(EncoderTest, IndicesStayExactBesideActivations) {
  constexpr int64_t kWidth = 1001;
  const Tensor values = Tensor::zeros(DType::f32, {2, kWidth});
  values.as<float>()[999] = values.as<float>()[kWidth + 515] = 1;
  ProgramBuilder b;
  const Expr x = b.activate(b.input("x", DType::f32, {2, kWidth}), Activation::relu);
  const Expr ones = b.elementwise(Function::less_equal, {0.0F, b.reshape(x, {-1})});
  const Expr counted = b.reduce(ones, Reduction::cumulative_sum);
  b.output(b.cast(b.take(counted, b.reduce(x, Reduction::argmax)), DType::i64));
  const Tensor found = run(b.compile(), {values});
  ASSERT_EQ(found.shape, (Shape{2, 1}));
  EXPECT_EQ(found.as<int64_t>()[0], 1000);
  EXPECT_EQ(found.as<int64_t>()[1], 516);
}

TEST_P(EncoderTest, ALoadedProgramGivesTheSameBits) {
  const EncoderStyle style{.rotary = Rotary::pairs_after_class_token, .masked = true};
  const std::vector<Tensor> inputs = inputs_for(style, 2, 9);
  for (const Format format : {Format::nvfp4, Format::mxfp8, Format::fp8_block, Format::int4}) {
    const Scratch file;
    const Program program = Encoder(style).compile({.quantize = format});
    program.save(file.path(), "caf\xC3\xA9 \"\n");
    const Program loaded = Program::load(file.path());
    // Over the file that it is reading.
    loaded.save(file.path());
    EXPECT_EQ(error_of(run(loaded, inputs), run(program, inputs)), 0);
    EXPECT_EQ(loaded.notes(), "caf\xC3\xA9 \"\n");
    EXPECT_EQ(loaded.inputs()[0].shape, (std::vector<std::string>{"batch", "tokens", "32"}));
    EXPECT_EQ(loaded.outputs()[0].name, "y");
    const ProgramReport report = loaded.explain(shapes_of(inputs), "cpu");
    EXPECT_EQ(std::ranges::count(report.formats, to_string(format), &FormatReport::format), 1);
  }
}

TEST(Encoder, OnAGpuNoRoundingNeedsALaunchOfItsOwn) {
  for (const Format format : {Format::fp8, Format::nvfp4}) {
    const EncoderStyle style{.projections = Projections::separate,
                             .rounding = format,
                             .head_size = 64,
                             .dtype = DType::bf16};
    const Program program = Encoder(style).compile({.quantize = format});
    for (const int64_t batch : {1, 64}) {
      const std::vector<Tensor> inputs = inputs_for(style, batch, 50);
      EXPECT_EQ(ops_of(program, inputs, "h100"),
                "rms_norm linear dense_attention linear rms_norm linear linear rms_norm");
      EXPECT_EQ(program.explain(shapes_of(inputs), "h100").activations, "checkpoint");
    }
  }
}

TEST(Encoder, WhateverSizesComeFirstEveryCardHasAPlanForTheOthers) {
  const std::vector<Sizes> all_sizes{{0, 5}, {5, 0}, {1, 1}, {1000, 50}};
  for (const Format format : {Format::fp8, Format::nvfp4, Format::mxfp4}) {
    const Scratch file;
    Encoder({.rotary = Rotary::halves, .masked = true, .rounding = format, .head_size = 64})
        .compile({.quantize = format})
        .save(file.path());
    Graph graph = read_program(file.path()).graph;
    simplify_general_ops(graph);
    for (const cuda::Target& card : cuda::kTargets) {
      for (const Sizes& first : all_sizes) {
        const CompiledGraph compiled(graph, cuda::describe_target(card.name), cuda::kernels(),
                                     {.typical_sizes = first});
        for (const Sizes& sizes : all_sizes) EXPECT_NO_THROW(compiled.schedule(sizes)) << card.name;
      }
    }
  }
}

TEST(Encoder, ScratchMemoryDoesNotGrowWithDepth) {
  const auto scratch = [](int layers) {
    return Encoder({.layers = layers}).compile().explain({{4, 50, 32}}, "cpu").scratch_bytes;
  };
  EXPECT_EQ(scratch(20), scratch(4));
}

TEST(Encoder, SizesAndAxesThatDoNotFitAreRefused) {
  const Program program = Encoder({.rotary = Rotary::pairs_after_class_token}).compile();
  EXPECT_REFUSED(program.run(inputs_for({}, 1, 51)), "tokens", "at most 50", "51");
  EXPECT_REFUSED(program.run(inputs_for({}, 1, 0)), "(tokens-1)", "at least 0");

  ProgramBuilder b;
  const Size rows = b.symbol("rows");
  const Expr x = b.input("x", DType::f32, {rows, 4});
  EXPECT_REFUSED(b.permute(x, {0, 0}), "permute", "[0, 0]");
  EXPECT_REFUSED(b.slice(x, 1, 2, 3), "slice", "[4]");
  EXPECT_REFUSED(b.reduce(x, Reduction::sum, 2), "axis", "2");
  EXPECT_REFUSED(b.expand(x, {rows, 8}), "[rows, 4]", "[rows, 8]");
  EXPECT_REFUSED(b.matmul(x, x), "matmul");
  EXPECT_REFUSED(b.attention(x, x, x), "queries");
  EXPECT_REFUSED(b.elementwise(Function::exp, {x, x}), "1 operands");
  EXPECT_REFUSED(b.convolve(x, {}, {.size = {2}}), "convolve");
  b.output(b.slice(x, 0, 0, 3));
  EXPECT_REFUSED(b.compile().run({random_floats({2, 4}, 1)}), "slice", "outside");
}

TEST(ProgramFile, AnyDamageIsRefused) {
  const Scratch file;
  Encoder({.head_size = 8}).compile().save(file.path());
  const std::string good = file.read();
  for (size_t at = 0; at < good.size(); at += at + 17 < good.size() ? 211 : 1) {
    std::string bad = good;
    bad[at] = static_cast<char>(bad[at] ^ 1 << at % 8);
    file.write(bad);
    EXPECT_REFUSED(Program::load(file.path()), file.path()) << at;
    file.write(good.substr(0, at));
    EXPECT_REFUSED(Program::load(file.path()), file.path()) << at;
  }
  const auto replaced = [&](const std::string& before, const std::string& after) {
    file.write(std::string(good).replace(good.find(before), before.size(), after));
    return file.path();
  };
  EXPECT_REFUSED(Program::load(replaced(R"("version":"1")", R"("version":"2")")), "version 2",
                 "upgrade");
  EXPECT_REFUSED(Program::load(replaced("nybble.program", "something.else")), "not a program");
  EXPECT_REFUSED(Program::load(replaced("epsilon", "epsilom")), "damaged");
}

TEST(ProgramFile, AFailedSaveLeavesWhatWasThere) {
  const Scratch file;
  file.write("before");
  const Tensor weight = random_floats({4, 32}, 1);
  weight.as<float>()[100] = NAN;
  ProgramBuilder b;
  b.output(b.linear(b.input("x", DType::f32, {1, 32}), {.up = weight}));
  EXPECT_REFUSED(b.compile({.quantize = Format::mxfp4}).save(file.path()), "NaN");
  EXPECT_REFUSED(b.compile().save(file.path(), "\xFF"), "UTF-8");
  EXPECT_REFUSED(b.compile().save(file.path() + "/inside"), "cannot write");
  EXPECT_EQ(file.read(), "before");
  EXPECT_EQ(file.files(), 1);
}

}  // namespace
}  // namespace nybble::test
