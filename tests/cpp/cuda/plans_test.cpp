#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <string>

#include "backends/cuda/attention/schedule.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/ops/sizes.h"
#include "backends/cuda/targets.h"
#include "graph/ops/sample.h"

namespace nybble::cuda {
namespace {

using Outcomes = std::map<std::string, PlanOrRejection>;

constexpr const char* kDecode = "cuda.attention.decode";
constexpr const char* kPrefill = "cuda.attention.prefill";

template <class Op>
Outcomes plan(const Op& op, std::string_view target, const std::vector<Operand>& inputs,
              const Operand& output) {
  const Node node{.op = Op::kName, .attributes = to_attributes(op)};
  const Device device = describe_target(target);
  const Problem problem{node, device, ActivationMode::full, inputs, {{}, {}, {}, {}}, {output}};
  Outcomes outcomes;
  for (const KernelEntry& kernel : kernels()) {
    if (kernel.op == node.op) outcomes[kernel.name] = kernel.plan(problem);
  }
  return outcomes;
}

Outcomes plan_attention(std::string_view target, int64_t rows, int64_t sequences,
                        int32_t head_size = 128) {
  const Operand per_row{DType::i32, {rows}};
  return plan(AttentionOp{.heads = 32, .kv_heads = 4, .head_size = head_size}, target,
              {{DType::bf16, {rows, 40 * head_size}},
               per_row,
               per_row,
               {DType::i32, {sequences, 2}},
               {DType::i32, {sequences, 640}}},
              {DType::bf16, {rows, 32 * head_size}});
}

std::string cheapest(const Outcomes& outcomes) {
  const auto cost = [](const auto& entry) {
    const Plan* plan = std::get_if<Plan>(&entry.second);
    return plan == nullptr ? HUGE_VAL : plan->microseconds;
  };
  return std::ranges::min_element(outcomes, {}, cost)->first;
}

TEST(AttentionPlans, DecodeForFewRowsASequenceAndPrefillForMany) {
  for (const Target& card : kTargets) {
    SCOPED_TRACE(card.name);
    for (const int64_t sequences : {1, 8, 256}) {
      EXPECT_EQ(cheapest(plan_attention(card.name, sequences, sequences)), kDecode);
      // On Hopper too, the estimates favour mma.sync for many short sequences.
      const bool wgmma = card.architecture == 90 && sequences < 256;
      EXPECT_EQ(cheapest(plan_attention(card.name, 512 + sequences, sequences)),
                wgmma ? "cuda.attention.wgmma" : kPrefill);
    }
    EXPECT_EQ(cheapest(plan_attention(card.name, 4, 1)), kDecode);
  }
}

TEST(AttentionPlans, SplitOneRowOverTheCardAndALargeBatchNotAtAll) {
  for (const Target& card : kTargets) {
    const auto splits = [&](int64_t rows) {
      const Outcomes outcomes = plan_attention(card.name, rows, rows);
      return std::get<Plan>(outcomes.at(kDecode)).parameters<attention::Sizes>().splits;
    };
    EXPECT_EQ(splits(1), card.processors / 4) << card.name;
    EXPECT_EQ(splits(256), 1) << card.name;
  }
}

TEST(AttentionPlans, NameAHeadSizeThatTheyCannotRun) {
  for (const int32_t head_size : {100, 264}) {
    for (const auto& [kernel, outcome] : plan_attention("h100", 1, 1, head_size)) {
      if (kernel.ends_with("latent")) continue;
      EXPECT_TRUE(std::get<Rejection>(outcome).reason.ends_with(std::to_string(head_size)));
    }
  }
}

TEST(SamplePlans, CoverTheRowAndUseClustersOnlyWhereTheyExist) {
  for (const Target& card : kTargets) {
    for (const int64_t vocabulary : {1, 4099, 50257, 151936, 262144}) {
      const Outcomes outcomes =
          plan(SampleOp{}, card.name, {{DType::f32, {1, vocabulary}}, {DType::f32, {1, 5}}},
               {DType::i32, {1}});
      const auto sizes = std::get<Plan>(outcomes.at("cuda.sample")).parameters<SampleSizes>();
      EXPECT_GE(sizes.cluster_blocks * SampleSizes::kThreads / 32 * sizes.warp_tokens, vocabulary);
      EXPECT_EQ(sizes.cluster_blocks > 1, card.architecture >= 90 && vocabulary > 4099);
    }
  }
}

}  // namespace
}  // namespace nybble::cuda
