#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "api/plain.h"
#include "support/on_each_device.h"
#include "support/refusals.h"

namespace nybble::test {
namespace {

constexpr int64_t kExperts = 6;
constexpr int64_t kHidden = 96;
constexpr int64_t kWidth = 48;

MoeParameters random_experts(Format format, bool gated) {
  const auto weight = [&](Shape shape, uint32_t seed) {
    const Tensor floats = random_floats(std::move(shape), seed, 0.12F);
    return format == Format::fp32 ? Parameter(floats) : Parameter(quantize(floats, format));
  };
  return {.up = weight({kExperts, kWidth, kHidden}, 1),
          .down = weight({kExperts, kHidden, kWidth}, 2),
          .gate = gated ? weight({kExperts, kWidth, kHidden}, 3) : Tensor::empty(DType::f32, {0}),
          .up_bias = random_floats({kExperts, kWidth}, 4),
          .down_bias = random_floats({kExperts, kHidden}, 5),
          .activation = parse_activation(gated ? "swiglu" : "relu2", gated),
          .top_k = 2};
}

Tensor run_expert(const MoeParameters& moe, int64_t expert, const Tensor& x) {
  Tensor inner = times_transposed(x, moe.up.matrix(expert),
                                  moe.up_bias.matrix().as<float>() + expert * kWidth);
  const Tensor gate = moe.gate ? times_transposed(x, moe.gate.matrix(expert)) : inner;
  for (int64_t i = 0; i < inner.count(); ++i) {
    const float g = gate.as<float>()[i];
    inner.as<float>()[i] *= moe.gate ? g / (1 + std::exp(-g)) : std::max(g, 0.0F);
  }
  return times_transposed(inner, moe.down.matrix(expert),
                          moe.down_bias.matrix().as<float>() + expert * kHidden);
}

Tensor run_top_two(const MoeParameters& moe, const Tensor& x, const Tensor& router_logits) {
  std::vector<Tensor> outputs(kExperts);
  for (int64_t expert = 0; expert < kExperts; ++expert)
    outputs[expert] = run_expert(moe, expert, x);
  Tensor y = Tensor::empty(DType::f32, x.shape);
  for (int64_t i = 0; i < y.count(); ++i) {
    const float* logits = router_logits.as<float>() + i / kHidden * kExperts;
    std::vector<int> order(kExperts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
    const float second_share = 1 / (1 + std::exp(logits[order[0]] - logits[order[1]]));
    y.as<float>()[i] =
        std::lerp(outputs[order[0]].as<float>()[i], outputs[order[1]].as<float>()[i], second_share);
  }
  return y;
}

using LayersTest = OnEachDevice;
NYBBLE_TEST_ON_EACH_DEVICE(LayersTest);

TEST_P(LayersTest, SpareRowsOfNanChangeNoBitOfAReplay) {
  constexpr int64_t kRows = 8;
  constexpr int64_t kRealRows = 5;
  const Context context(GetParam());
  MoeParameters experts = random_experts(Format::nvfp4, true);
  experts.round_input = {Format::nvfp4};
  ProgramBuilder builder;
  const Expr x = builder.input("x", DType::f32, {kRows, kHidden});
  builder.output(builder.moe(x, builder.input("logits", DType::f32, {kRows, kExperts}), experts));

  const auto replay = [&](const Program& program, float spare) {
    std::vector<Tensor> inputs;
    for (const int64_t columns : {kHidden, kExperts}) {
      const Tensor values = random_floats({kRows, columns}, columns);
      std::fill_n(values.as<float>() + kRealRows * columns, (kRows - kRealRows) * columns, spare);
      inputs.push_back(context.upload(values));
    }
    return to_host(program.time(inputs, 2).outputs[0]);
  };
  const ProgramReport report =
      builder.compile().explain({{kRows, kHidden}, {kRows, kExperts}}, GetParam());
  const OpReport& moe = *std::ranges::find(report.ops, "moe", &OpReport::op);
  std::vector kernels{moe.kernel};
  for (const auto& [kernel, reason] : moe.rejected) {
    if (reason.starts_with("no faster")) kernels.push_back(kernel);
  }
  for (const std::string& kernel : kernels) {
    const Program program = builder.compile({.kernels = {.forced = kernel}});
    const Tensor clean = replay(program, 0);
    EXPECT_NE(clean.as<float>()[0], 0);
    EXPECT_EQ(
        std::memcmp(clean.data, replay(program, NAN).data, kRealRows * kHidden * sizeof(float)), 0)
        << kernel;
  }
}

TEST_P(LayersTest, LinearKeepsTheRankTypeAndDeviceOfItsInput) {
  const Context context(GetParam());
  const Tensor floats = random_floats({40, 200}, 1, 0.1F);
  const Tensor bias = random_floats({40}, 2);
  for (const Parameter& weight : {Parameter(floats), Parameter(quantize(floats, Format::nvfp4))}) {
    const Linear linear(weight, bias);
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      for (const Shape& shape : {Shape{200}, Shape{2, 3, 5, 200}, Shape{0, 200}}) {
        const Tensor x = random_floats(shape, 3);
        const Tensor y = linear(context.upload(x.to(dtype)));
        EXPECT_EQ(y.dtype, dtype);
        EXPECT_EQ(y.device, context.info().kind);
        EXPECT_LT(error_of(y, times_transposed(x, weight.matrix(), bias.as<float>())),
                  kLinearTolerance);
      }
    }
  }
}

TEST_P(LayersTest, MoeMatchesWithAndWithoutAGate) {
  const Context context(GetParam());
  const Tensor x = random_floats({3, 7, kHidden}, 6);
  const Tensor logits = random_floats({3, 7, kExperts}, 7);
  for (const Format format : {Format::fp32, Format::nvfp4, Format::int8}) {
    for (const bool gated : {true, false}) {
      const MoeParameters parameters = random_experts(format, gated);
      const MoE moe(parameters);
      for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
        const Tensor y = moe(context.upload(x.to(dtype)), context.upload(logits.to(dtype)));
        EXPECT_EQ(y.dtype, dtype);
        EXPECT_LT(error_of(y, run_top_two(parameters, x, logits)), kMoeTolerance);
      }
    }
  }
}

TEST(Layers, AStridedInputIsRead) {
  const Tensor weight = random_floats({4, 8}, 1);
  Tensor transposed = random_floats({8, 3}, 2);
  transposed.shape = {3, 8};
  transposed.strides = {1, 3};
  EXPECT_LT(error_of(Linear(weight)(transposed), times_transposed(transposed.contiguous(), weight)),
            kLinearTolerance);
}

TEST(Layers, ExplainNeedsNoGpu) {
  const ProgramReport report = MoE(random_experts(Format::nvfp4, true)).explain(4, "h100");
  ASSERT_EQ(report.ops.size(), 1);
  EXPECT_TRUE(report.ops[0].kernel.starts_with("cuda.moe"));
}

TEST(Layers, BadArgumentsAreRefusedByName) {
  MoeParameters parameters = random_experts(Format::int8, true);
  const MoE moe(parameters);
  const Tensor x = Tensor::zeros(DType::f32, {2, kHidden});
  const Tensor logits = Tensor::zeros(DType::f32, {2, kExperts});
  EXPECT_REFUSED(moe(logits, logits), "x:", "[..., 96]", "[2, 6]");
  EXPECT_REFUSED(moe(x, x), "router_logits", "[2, 6]", "[2, 96]");
  EXPECT_REFUSED(moe(Tensor::zeros(DType::i32, x.shape), logits), "x:", "int32");
  EXPECT_REFUSED(Linear(parameters.up), "weight", "[6, 48, 96]");
  EXPECT_REFUSED(Linear(x, logits), "bias");
  EXPECT_REFUSED(parse_activation("swiglu", false), "needs a gate");
  EXPECT_REFUSED(parse_activation("tanh", true), "relu2", "tanh");
  parameters.top_k = 7;
  EXPECT_REFUSED(MoE(parameters), "top_k", "7");
  parameters.top_k = 1;
  parameters.down = parameters.up;
  EXPECT_REFUSED(MoE(parameters), "down");
}

}  // namespace
}  // namespace nybble::test
