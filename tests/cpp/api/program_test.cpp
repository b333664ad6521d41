#include <gtest/gtest.h>

#include <algorithm>
#include <thread>
#include <vector>

#include "api/plain.h"
#include "runtime/backend.h"
#include "support/on_each_device.h"
#include "support/refusals.h"

namespace nybble::test {
namespace {

Program linear_program(const Parameter& weight) {
  ProgramBuilder builder;
  const Expr x = builder.input("x", DType::f32, {builder.symbol("rows"), weight.shape().back()});
  builder.output(builder.linear(x, {.up = weight}));
  return builder.compile();
}

class ProgramTest : public OnEachDevice {
 protected:
  Tensor put(const Tensor& x) const { return Context(GetParam()).upload(x); }
};
NYBBLE_TEST_ON_EACH_DEVICE(ProgramTest);

TEST_P(ProgramTest, ARankFiveGraphRunsAtAnyTwoSizes) {
  const Parameter weight = quantize(random_floats({40, 40}, 1, 0.15F), Format::mxfp4);
  const Tensor bias = random_floats({40}, 2);
  ProgramBuilder builder;
  const Size clips = builder.symbol("clips");
  const Size frames = builder.symbol("frames");
  const Expr x = builder.input("video", DType::f32, {clips, frames, 3, 2, 40});
  const Expr sum = builder.add(x, builder.linear(x, {.up = weight, .bias = bias}));
  builder.output(sum);
  builder.output(builder.reshape(sum, {clips * frames, -1}));
  const Program program = builder.compile();

  for (const auto& [n, t] : {std::pair{1, 1}, {2, 5}, {7, 3}, {0, 4}}) {
    const Tensor video = random_floats({n, t, 3, 2, 40}, 3);
    Tensor expected = times_transposed(video, weight.matrix(), bias.as<float>());
    for (int64_t i = 0; i < video.count(); ++i) expected.as<float>()[i] += video.as<float>()[i];
    const std::vector<Tensor> outputs = program.run({put(video)});
    EXPECT_LT(error_of(outputs[0], expected), kLinearTolerance);
    expected.shape = {n * t, 240};
    EXPECT_LT(error_of(outputs[1], expected), kLinearTolerance);
  }
}

TEST_P(ProgramTest, AnInferredAxisIsKnownWhateverTheSequenceLength) {
  const Parameter weight = quantize(random_floats({16, 2048}, 1, 0.02F), Format::nvfp4);
  ProgramBuilder builder;
  const Size length = builder.symbol("s");
  const Expr flat =
      builder.reshape(builder.input("x", DType::f32, {1, length, 32, 64}), {1, length, -1});
  EXPECT_EQ(builder.shape(flat).back(), Size(2048));
  constexpr float kLargest = 3.5F;
  builder.output(builder.linear(builder.quantize(flat, Format::nvfp4, kLargest), {.up = weight}));
  const Program program = builder.compile();

  for (const int64_t s : {1, 7, 577}) {
    Tensor x = random_floats({1, s, 32, 64}, 2, 0.5F);
    x.as<float>()[0] = kLargest;  // So the quantizer below finds the same global scale.
    const Tensor y = program.run({put(x)})[0];
    x.shape = {1, s, 2048};
    const Tensor rounded = quantize(x, Format::nvfp4).dequantize();
    EXPECT_LT(error_of(y, times_transposed(rounded, weight.matrix())), kLinearTolerance);
  }
}

TEST_P(ProgramTest, ElementwiseOpsMatchTheirDefinitions) {
  const Tensor table = random_floats({5, 8}, 1);
  const Tensor gain = random_floats({8}, 2);
  ProgramBuilder builder;
  const Expr x = builder.embedding(builder.input("id", DType::i32, {1}), table);
  const Expr row_of_gains = builder.constant(gain);
  builder.output(builder.concat({builder.rms_norm(x, gain),
                                 builder.add(builder.multiply(x, row_of_gains), row_of_gains),
                                 builder.multiply(x, builder.activate(x, Activation::relu2)),
                                 builder.activate(x, x, Activation::silu)}));

  const int32_t id = 3;
  const float* row = table.as<float>() + id * 8;
  float squares = 0;
  for (int i = 0; i < 8; ++i) squares += row[i] * row[i];
  const Tensor expected = Tensor::empty(DType::f32, {1, 32});
  for (int i = 0; i < 8; ++i) {
    const float v = row[i];
    const float g = gain.as<float>()[i];
    expected.as<float>()[i] = v / std::sqrt(squares / 8) * g;
    expected.as<float>()[8 + i] = v * g + g;
    expected.as<float>()[16 + i] = v > 0 ? v * v * v : 0;
    expected.as<float>()[24 + i] = v * v / (1 + std::exp(-v));
  }
  const Tensor y = builder.compile().run({put(Tensor::borrow(DType::i32, {1}, &id))})[0];
  EXPECT_LT(error_of(y, expected), kLinearTolerance);
}

TEST_P(ProgramTest, ThreadsOnTheirOwnStreamsGetTheirOwnResults) {
  const Parameter weight = Parameter::random(Format::nvfp4, {64, 256}, 1);
  const Program program = linear_program(weight);
  std::vector<std::jthread> threads;
  for (const int rows : {1, 5, 40}) {
    threads.emplace_back([&, rows] {
      const std::shared_ptr<void> stream = Context(GetParam()).backend()->make_stream();
      std::vector<Tensor> inputs(10);
      std::vector<Tensor> outputs(10);
      for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = put(random_floats({rows, 256}, i));
      for (size_t i = 0; i < inputs.size(); ++i) {
        outputs[i] = program.run({inputs[i]}, stream.get())[0];
      }
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Tensor expected = times_transposed(to_host(inputs[i]), weight.matrix());
        EXPECT_LT(error_of(outputs[i], expected, stream.get()), kLinearTolerance);
      }
    });
  }
}

TEST_P(ProgramTest, TimedReplaysComputeWhatARunDoes) {
  const Program program = linear_program(Parameter::random(Format::int8, {64, 256}, 1));
  const Tensor x = put(random_floats({3, 256}, 2));
  const Timing timing = program.time({x}, 4);
  EXPECT_EQ(timing.seconds.size(), 4);
  EXPECT_EQ(error_of(timing.outputs[0], to_host(program.run({x})[0])), 0);
}

TEST(Program, AParameterThatIsUsedTwiceIsPackedOnce) {
  const Parameter weight = Parameter::random(Format::nvfp4, {128, 128}, 1);
  ProgramBuilder builder;
  const Expr x = builder.input("x", DType::f32, {builder.symbol("rows"), 128});
  builder.output(builder.linear(builder.linear(x, {.up = weight}), {.up = weight}));
  const ProgramReport report = builder.compile().explain({{4, 128}}, "cpu");
  EXPECT_EQ(report.ops.size(), 2);
  EXPECT_EQ(report.weight_bytes, linear_program(weight).explain({{4, 128}}, "cpu").weight_bytes);
  EXPECT_EQ(weight.matrix_bytes(), 128 * 128 * 9 / 16);
}

TEST(Program, BadInputsAreRefusedByName) {
  const Program program = linear_program(random_floats({4, 8}, 1));
  EXPECT_REFUSED(program.run({}), "expected 1", "found 0");
  EXPECT_REFUSED(program.run({Tensor::zeros(DType::f32, {2, 9})}), "x", "[rows, 8]", "[2, 9]");
  EXPECT_REFUSED(program.run({Tensor::zeros(DType::f32, {8})}), "x", "[8]");
  EXPECT_REFUSED(program.run({Tensor::zeros(DType::i32, {2, 8})}), "x", "float32", "int32");
  EXPECT_REFUSED(program.run({Tensor::borrow(DType::f32, {2, 8}, nullptr)}), "x", "null");
}

TEST(Program, BadGraphsAreRefusedAsTheyAreBuilt) {
  ProgramBuilder builder;
  const Expr x = builder.input("x", DType::f32, {3, 8});
  EXPECT_REFUSED(builder.linear(x, {.up = random_floats({4, 9}, 1)}), "8", "9");
  EXPECT_REFUSED(builder.linear(x, {}), "weight");
  EXPECT_REFUSED(builder.reshape(x, {5, -1}), "[3, 8]");
  EXPECT_REFUSED(builder.add(x, Expr{99}), "99");
  EXPECT_REFUSED(builder.compile(), "output");
}

TEST(Context, AutoTakesTheGpuIfThereIsOneAndDevicesAreShared) {
  EXPECT_EQ(Context().info().kind, has_gpu() ? DeviceKind::cuda : DeviceKind::cpu);
  EXPECT_EQ(Context("cpu").backend(), Context("cpu").backend());
  EXPECT_EQ(Context("cpu", 1).info().processors, 1);
}

TEST(Context, AGpuThatCannotBeUsedIsAnErrorThatPointsToTheCpu) {
  EXPECT_REFUSED(Context("cuda:99"), "--device cpu");
  EXPECT_REFUSED(Context("cuda:x"), "cuda:x");
  EXPECT_REFUSED(Context("cpu", -1), "threads");
}

}  // namespace
}  // namespace nybble::test
