// Every published config, in every format, on every card that can be named.

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <set>
#include <tuple>

#include "backends/cuda/cuda.h"
#include "backends/cuda/matmul/plan.h"
#include "backends/cuda/targets.h"
#include "engine/planned_model.h"
#include "graph/builder.h"
#include "graph/op.h"
#include "graph/ops/embedding.h"
#include "support/refusals.h"
#include "support/test_weights.h"

namespace nybble::cuda {
namespace {

constexpr std::array kFormats{Format::bf16,      Format::nvfp4, Format::mxfp4,
                              Format::mxfp8,     Format::fp8,   Format::fp8_channel,
                              Format::fp8_block, Format::int8,  Format::int4};

void expect_within_limits(const Choice& choice, const Device& device) {
  const std::string& name = choice.kernel->name;
  const bool streams = name.ends_with(".stream");
  const auto plan = choice.plan.parameters<MatmulPlan>();
  for (const Product& product : {plan.first, plan.second}) {
    const int fixed = streams ? kStreamBookBytes : kPortableStaticBytes;
    EXPECT_LE(product.shared_bytes + fixed, device.shared_bytes_per_block) << name;
    EXPECT_TRUE(streams || product.blocks <= (product.light ? 2 : 1) * device.processors) << name;
  }
}

// The layout is settled for one token, as at load, and must serve every size.
void expect_kernels(const engine::PlannedModel& planned, const Node& node, const Device& device,
                    std::optional<Format> format, ActivationMode activations) {
  std::vector<WeightUse> packed;
  for (const int64_t tokens : {1, 12, 2048}) {
    Problem problem = make_problem(planned.compiled.graph(), node, planned.sizes_of_step(tokens),
                                   device, activations);
    std::vector<Weight> others;
    others.reserve(problem.weights.size());
    for (const Weight*& weight : problem.weights) {
      if (!format || weight == nullptr || weight->rows == 1) continue;
      weight = &others.emplace_back(Weight{weight->name, weight->matrices, weight->rows,
                                           weight->columns, *format, encoding_of(*format)});
    }
    const Choice choice = select_kernel(problem, kernels(), {}, tokens == 1 ? nullptr : &packed);
    packed = weight_uses(problem, choice.plan);
    if (node.is<LinearOp>() || node.is<MoeOp>()) expect_within_limits(choice, device);
  }
}

void expect_kernels_on_every_card(const engine::PlannedModel& planned, const Node& node) {
  for (const Target& card : kTargets) {
    SCOPED_TRACE(card.name);
    const Device device = describe_target(card.name);
    expect_kernels(planned, node, device, std::nullopt, ActivationMode::full);
    if (!node.is<LinearOp>() && !node.is<MoeOp>() && !node.is<EmbeddingOp>()) continue;
    for (const Format format : kFormats) {
      expect_kernels(planned, node, device, format, ActivationMode::full);
      if (narrowest_mma(encoding_of(format)) == Mma::bf16) continue;
      expect_kernels(planned, node, device, format, ActivationMode::fp8);
    }
  }
}

TEST(Cards, HaveAKernelForEveryOpOfEveryPublishedConfig) {
  const char* data = std::getenv("NYBBLE_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
  const test::Warnings warnings;
  std::set<std::tuple<std::string, Attributes, Shape>> seen;
  for (const auto& entry :
       std::filesystem::directory_iterator(std::string(data) + "/model-configs")) {
    if (!entry.is_directory() || entry.path().filename().string().starts_with("gemma")) continue;
    SCOPED_TRACE(entry.path());
    const Checkpoint checkpoint = Checkpoint::random(entry.path(), {});
    const engine::PlannedModel planned = engine::plan_model(
        engine::build_share(checkpoint, {}), checkpoint, {}, describe_target("a100"), kernels());
    const Graph& graph = planned.compiled.graph();
    for (const Node& node : graph.nodes) {
      Shape sizes{graph.values[node.outputs[0]].type.shape.back().factor};
      for (const WeightId id : node.weights) {
        if (id == kAbsent) continue;
        const Weight& weight = graph.weights[id];
        sizes.insert(sizes.end(), {weight.matrices, weight.rows, weight.columns});
      }
      if (find_op(node.op).view || !seen.emplace(node.op, node.attributes, sizes).second) continue;
      expect_kernels_on_every_card(planned, node);
    }
  }
  EXPECT_GT(seen.size(), 100);
}

// For a dense layer and then a layer of experts, of Qwen3's sizes.
std::vector<Choice> choose(const Device& device, Format weights, Format rounding, int64_t tokens,
                           const KernelOptions& filter = {}) {
  test::TestWeights source;
  GraphBuilder b;
  const auto weight = [&](const MatrixRef& matrix) {
    return b.weight(source.add(matrix, encoding_of(weights)));
  };
  ValueId x = b.input("x", DType::f16, {{tokens}, {2048}});
  if (rounding != Format::fp32) x = b.quantize(x, {rounding});
  b.output(b.linear(x, {weight({"dense", 1, 12288, 2048})}));
  b.output(b.moe(x, b.input("logits", DType::f32, {{tokens}, {128}}),
                 {.up = weight({"up", 128, 768, 2048}),
                  .gate = weight({"gate", 128, 768, 2048}),
                  .down = weight({"down", 128, 2048, 768})},
                 {.top_k = 8, .inner_format = rounding}));
  std::vector<Choice> choices =
      CompiledGraph(b.finish(), device, kernels(), {.filter = filter}).schedule({}).choices;
  std::erase_if(choices, [](const Choice& choice) {
    return choice.kernel->op != LinearOp::kName && choice.kernel->op != MoeOp::kName;
  });
  return choices;
}

TEST(Cards, TakeNativeFp4ForABatchWhereverTheyHaveIt) {
  for (const Target& card : kTargets) {
    for (const auto& [weights, rounding] :
         {std::pair{Format::nvfp4, Format::nvfp4}, {Format::mxfp4, Format::mxfp8}}) {
      SCOPED_TRACE(std::string(card.name) + ", " + std::string(to_string(weights)));
      const Device device = describe_target(card.name);
      const std::vector<Choice> batch = choose(device, weights, rounding, 4096);
      EXPECT_EQ(batch[0].kernel->name == kLinearScaled, has_block_scaled_mma(card.architecture));
      EXPECT_EQ(batch[0].kernel->name == kLinearLibrary, has_tensor_memory(card.architecture));
      EXPECT_EQ(batch[1].kernel->name == kMoeScaled, has_block_scaled_mma(card.architecture));
      EXPECT_EQ(choose(device, weights, rounding, 1)[0].kernel->name, kLinearStream);
    }
  }
}

TEST(Cards, OverlapTheProductsOfExpertsWhereverTheyCan) {
  const auto overlaps = [](std::string_view card, MoeOverlap overlap) {
    const auto choices =
        choose(describe_target(card), Format::nvfp4, Format::fp32, 24, {.moe_overlap = overlap});
    return choices[1].kernel->name.ends_with(".overlap");
  };
  for (const Target& card : kTargets) {
    if (card.architecture >= 90) {
      EXPECT_TRUE(overlaps(card.name, MoeOverlap::on)) << card.name;
    } else {
      EXPECT_FALSE(overlaps(card.name, MoeOverlap::automatic)) << card.name;
      EXPECT_REFUSED(overlaps(card.name, MoeOverlap::on), "dependent launch");
    }
  }
  // Left to the estimate, it is taken where a last wave of tiles would leave memory idle.
  for (const char* card : {"h100", "b200", "b300", "rubin", "rtx5090", "rtxpro6000"}) {
    EXPECT_TRUE(overlaps(card, MoeOverlap::automatic)) << card;
  }
}

TEST(Cards, SayOnceWhyABarredKernelDoesNotRun) {
  Device device = describe_target("b200");
  device.barred = {{"*.cublaslt", "the test says so"}};
  const auto warns = [&](Format rounding) {
    const test::Warnings warnings;
    EXPECT_EQ(choose(device, Format::nvfp4, rounding, 4096)[0].kernel->name, kLinearPortable);
    return warnings.contain("the test says so");
  };
  EXPECT_FALSE(warns(Format::fp32));
  EXPECT_TRUE(warns(Format::nvfp4));
  EXPECT_FALSE(warns(Format::nvfp4));
  const std::vector<RejectedKernel> rejected =
      choose(device, Format::nvfp4, Format::nvfp4, 4096)[0].rejected;
  EXPECT_EQ(std::ranges::count(rejected, "the test says so", &RejectedKernel::reason), 1);
}

}  // namespace
}  // namespace nybble::cuda
