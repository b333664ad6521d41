// The references judge every kernel, so here they meet values worked out by hand.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "formats/memory_source.h"
#include "graph/builder.h"
#include "support/interpreter.h"
#include "support/test_weights.h"

namespace nybble::test {
namespace {

class Reference : public testing::Test {
 protected:
  template <class T>
  static Tensor tensor(const Shape& shape, const std::vector<T>& values) {
    Tensor x = Tensor::zeros(std::is_integral_v<T> ? DType::i32 : DType::f32, shape);
    std::ranges::copy(values, x.as<T>());
    return x;
  }

  template <class T = float>
  ValueId input(const Shape& shape, const std::vector<T>& values) {
    std::vector<Dim> dims;
    for (const int64_t size : shape) dims.push_back({size});
    return b.input("x", inputs.emplace_back(tensor(shape, values)).dtype, dims);
  }

  WeightId weight(const char* name, const Shape& shape, const std::vector<float>& values) {
    return b.weight(source->add(name, tensor(shape, values)));
  }

  Tensor run(ValueId result) {
    b.output(result);
    return Interpreter(b.finish(), source, 1).run({}, inputs)[0];
  }

  void expect(ValueId result, const std::vector<float>& values) {
    const Tensor found = run(result);
    ASSERT_EQ(found.count(), std::ssize(values));
    for (size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(floats(found)[i], values[i], 1e-5) << i;
  }

  static constexpr float kLog3 = 1.0986123F;

  GraphBuilder b;
  std::shared_ptr<MemorySource> source = std::make_shared<MemorySource>();
  std::vector<Tensor> inputs;
};

TEST_F(Reference, GatedLinear) {
  expect(b.linear(input({2}, {1, 2}),
                  {.up = weight("up", {2, 2}, {1, 1, 2, 0}),
                   .gate = weight("gate", {2, 2}, {1, 0, -3, 1}),
                   .up_bias = weight("a", {2}, {10, 0}),
                   .gate_bias = weight("b", {2}, {1, 0})},
                  {Activation::relu2}),
         {4 * 13, 0});
}

TEST_F(Reference, MoeSkipsNanAndBreaksTiesDownwards) {
  const ValueId x = input({1}, {2});
  const ValueId logits = input({4}, {NAN, 0, kLog3, 0});
  expect(b.moe(x, logits,
               {.up = weight("up", {4, 1, 1}, {1, 2, 3, 4}),
                .down = weight("down", {4, 1, 1}, {1, 10, 100, 1000}),
                .down_bias = weight("b", {4, 1}, {0, -35, -590, 0})},
               {.activation = Activation::none, .routing = Routing::softmax_of_all, .top_k = 2}),
         {0.2F * 5 + 0.6F * 10});
}

TEST_F(Reference, RmsNorm) {
  expect(b.rms_norm(input({2}, {1, 7}), weight("gain", {2}, {2, 1}), 75), {0.2F, 0.7F});
}

TEST_F(Reference, RopeTurnsHalvesAndPassesTheRest) {
  const ValueId x = input({1, 1, 5}, {1, 2, 3, 4, 5});
  constexpr float kPi = std::numbers::pi_v<float>;
  expect(b.rope(x, input<int32_t>({1}, {2}), weight("f", {2}, {kPi / 4, kPi / 2}), {.gain = 2}),
         {-6, -4, 2, -8, 5});
}

TEST_F(Reference, AttentionIsCausalAndWindowed) {
  const ValueId qkv = input({4, 3}, {1, 0, 4, 1, 1, 8, 1, 0, 16, 1, 1, 1});
  const RaggedBatch batch{input<int32_t>({4}, {0, 1, 2, 0}), input<int32_t>({4}, {0, 0, 0, -1}),
                          input<int32_t>({1, 2}, {0, 3}), input<int32_t>({1, 1}, {0})};
  expect(b.attention(qkv, batch,
                     {.heads = 1, .kv_heads = 1, .head_size = 1, .scale = kLog3, .window = 2}),
         {4, 1 + 6, 6 + 4, 0});
}

TEST_F(Reference, QuantizeRunsBlocksAlongTheLastAxisAtAnyRank) {
  expect(b.quantize(input({1, 2, 1, 1, 4}, {6, 2.4F, -0.3F, 4.9F, 24, 5, 1, 13}), {Format::mxfp4}),
         {6, 2, -0.5F, 4, 24, 4, 0, 12});
}

TEST_F(Reference, SampleFiltersThenDraws) {
  const std::vector<float> row{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  std::vector<float> logits;
  for (int i = 0; i < 6; ++i) logits.insert(logits.end(), row.begin(), row.end());
  logits.back() = NAN;
  const ValueId x = input({6, 4}, logits);
  const Tensor tokens = run(b.sample(x, input({6, 5}, {0, 0, 1,     0,    0.9F,  //
                                                       1, 0, 1,     0,    0.6F,  //
                                                       1, 2, 1,     0,    0.6F,  //
                                                       1, 3, 0.75F, 0,    0.6F,  //
                                                       1, 0, 1,     0.3F, 0,     //
                                                       1, 0, 1,     0,    0})));
  EXPECT_TRUE(std::ranges::equal(ints(tokens), std::vector{1, 2, 3, 3, 1, -1}));
}

TEST(Attention, SeesBackToItsWindowOrItsChunkWhicheverIsNearer) {
  const AttentionOp op{.window = 5, .chunk = 8};
  EXPECT_EQ(op.first_visible(3), 0);
  EXPECT_EQ(op.first_visible(7), 3);
  EXPECT_EQ(op.first_visible(8), 8);
  EXPECT_EQ(op.first_visible(12), 8);
  EXPECT_EQ(op.first_visible(13), 9);
}

}  // namespace
}  // namespace nybble::test
