#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "backends/cpu/cpu.h"
#include "backends/cpu/instruction_sets.h"
#include "core/error.h"
#include "graph/builder.h"
#include "nybble/error.h"
#include "runtime/executor.h"
#include "support/test_weights.h"

namespace nybble::cpu {
namespace {

constexpr int64_t kWidth = 256;

// A graph with one output, whose first input is x [tokens, kWidth].
struct Layer {
  GraphBuilder builder;
  std::shared_ptr<test::TestWeights> weights = std::make_shared<test::TestWeights>();
  Dim tokens = builder.symbol("tokens");
  ValueId x = builder.input("x", DType::f32, {tokens, {kWidth}});
  Graph graph;

  WeightId matrices(const std::string& name, int64_t count, int64_t rows, Format format) {
    return builder.weight(weights->add({name, count, rows, kWidth}, encoding_of(format)));
  }

  void finish(ValueId y) {
    builder.output(y);
    graph = builder.finish();
  }

  std::vector<float> run(int threads, ActivationMode mode, int64_t rows,
                         const std::vector<const void*>& inputs) const {
    const auto backend = open(threads);
    Executor executor({graph, backend->device(), kernels(), {.activations = mode}}, backend,
                      weights);
    executor.allocate_state({.paged = 32});
    std::vector<float> y(
        element_count(evaluate(graph.values[graph.outputs[0]].type.shape, {rows})));
    executor.run({rows}, {inputs, {y.data()}}, nullptr);
    return y;
  }
};

Layer linear_layer(Format format) {
  Layer layer;
  layer.finish(layer.builder.linear(layer.x, {layer.matrices("up", 1, 40, format)}));
  return layer;
}

Layer moe_layer() {
  Layer layer;
  const ValueId logits = layer.builder.linear(
      layer.x, {layer.matrices("router", 1, 8, Format::bf16)}, {.f32_output = true});
  layer.finish(layer.builder.moe(layer.x, logits,
                                 {.up = layer.matrices("up", 8, kWidth, Format::nvfp4),
                                  .gate = layer.matrices("gate", 8, kWidth, Format::nvfp4),
                                  .down = layer.matrices("down", 8, kWidth, Format::int4)},
                                 {.top_k = 3}));
  return layer;
}

Choice choose(const Layer& layer, const Device& device, ActivationMode mode) {
  return CompiledGraph(layer.graph, device, kernels(), {.activations = mode})
      .schedule({1})
      .choices[0];
}

TEST(CpuKernels, ARowsBitsDependNeitherOnThreadsNorOnTheBatch) {
  constexpr int64_t kTokens = 1100;  // More than one pass.
  const Layer layer = moe_layer();
  const Tensor x = test::random_tensor({kTokens, kWidth}, 1);
  for (const ActivationMode mode : {ActivationMode::full, ActivationMode::int8}) {
    const std::vector<float> y = layer.run(1, mode, kTokens, {x.data});
    EXPECT_EQ(y, layer.run(3, mode, kTokens, {x.data}));
    for (const int64_t first : {int64_t{0}, (kTokens - 1) * kWidth}) {
      EXPECT_EQ(std::vector(y.begin() + first, y.begin() + first + kWidth),
                layer.run(2, mode, 1, {x.as<float>() + first}));
    }
  }
}

TEST(CpuKernels, AttentionsBitsDoNotDependOnThreads) {
  constexpr int64_t kTokens = 1100;  // The last tiles are split along the context.
  Layer layer;
  const RaggedBatch batch{layer.builder.input("positions", DType::i32, {layer.tokens}),
                          layer.builder.input("sequences", DType::i32, {layer.tokens}),
                          layer.builder.input("spans", DType::i32, {{1}, {2}}),
                          layer.builder.input("pages", DType::i32, {{1}, {32}})};
  layer.finish(layer.builder.attention(
      layer.x, batch, {.heads = 2, .kv_heads = 1, .head_size = 64, .scale = 0.125F}));
  const Tensor x = test::random_tensor({kTokens, kWidth}, 2);
  std::vector<int32_t> counting(kTokens);
  std::iota(counting.begin(), counting.end(), 0);
  const std::vector<int32_t> zeros(kTokens);
  const std::vector<int32_t> span{0, kTokens};
  const std::vector<const void*> inputs{x.data, counting.data(), zeros.data(), span.data(),
                                        counting.data()};
  EXPECT_EQ(layer.run(1, ActivationMode::full, kTokens, inputs),
            layer.run(5, ActivationMode::full, kTokens, inputs));
}

TEST(CpuKernels, Int8ActivationsKeepANaNAndKeepItInItsRow) {
  const Tensor x = test::random_tensor({2, kWidth}, 3);
  x.as<float>()[70] = NAN;
  const auto y = linear_layer(Format::nvfp4).run(1, ActivationMode::int8, 2, {x.data});
  for (size_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isnan(y[i]), i < y.size() / 2) << i;
}

TEST(CpuKernels, TheBestInstructionSetOfTheDeviceIsChosen) {
  const Layer layer = linear_layer(Format::nvfp4);
  for (size_t best = 0; best < kInstructionSets.size(); ++best) {
    const Choice choice = choose(layer, {.instruction_sets = ~0U << best}, ActivationMode::full);
    EXPECT_EQ(choice.kernel->name, std::string("cpu.linear.") + kInstructionSets[best].name);
    const auto is_lacking = [](const RejectedKernel& kernel) {
      return kernel.reason.starts_with("the processor lacks");
    };
    EXPECT_EQ(std::ranges::count_if(choice.rejected, is_lacking), best);
  }
}

TEST(CpuKernels, ThePlanSaysHowActivationsEnter) {
  const auto summary = [](Format format, ActivationMode mode, uint32_t sets = ~kFastBf16Dots) {
    return choose(linear_layer(format), {.instruction_sets = sets}, mode).plan.summary;
  };
  EXPECT_EQ(summary(Format::nvfp4, ActivationMode::int8), "2 panels, int8 activations");
  EXPECT_EQ(summary(Format::nvfp4, ActivationMode::full), "2 panels, f32 activations");
  EXPECT_EQ(summary(Format::fp8, ActivationMode::int8),
            "2 panels, f32 activations (the weights are not integers)");
  EXPECT_EQ(summary(Format::fp8, ActivationMode::full, ~0U), "2 panels, f32 activations");
  EXPECT_EQ(summary(Format::fp8, ActivationMode::int8, ~0U),
            text("2 panels, {} activations (the weights are not integers)",
                 kInstructionSets[0].bf16_dots ? "bf16" : "f32"));
}

TEST(CpuBackend, TakesTheThreadCountThatItIsGiven) {
  EXPECT_EQ(open(3)->device().processors, 3);
  EXPECT_GE(open()->device().processors, 1);
  EXPECT_THROW(open(-1), Error);
  EXPECT_THROW(open(100000), Error);
}

TEST(CpuBackend, ALargeAllocationTakesMemoryOnlyWhereItIsUsed) {
  constexpr int64_t kBytes = int64_t{1} << 30;
  const Memory memory = open()->allocate(kBytes);
  std::memset(memory.get(), 1, 100);
  std::vector<unsigned char> is_resident(kBytes / getpagesize());
  ASSERT_EQ(mincore(memory.get(), kBytes, is_resident.data()), 0);
  EXPECT_EQ(is_resident.front(), 1);
  EXPECT_LE(std::ranges::count(is_resident, 1) * getpagesize(), 2 << 20);
}

TEST(CpuBackend, AnImpossibleAllocationIsAnError) {
  EXPECT_THROW(open()->allocate(int64_t{1} << 60), Error);
}

}  // namespace
}  // namespace nybble::cpu
