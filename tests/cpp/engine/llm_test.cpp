#include "nybble/llm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>

#include "engine/model_folder.h"
#include "support/on_each_device.h"
#include "support/refusals.h"

namespace nybble {
namespace {

using test::ModelFolder;

class LlmTest : public test::OnEachDevice {
 protected:
  ModelOptions random_weights() const { return {.device = GetParam(), .random_weights = true}; }
};
NYBBLE_TEST_ON_EACH_DEVICE(LlmTest);

TEST_P(LlmTest, StopsAtAnIdThatOnlyTheGenerationConfigLists) {
  const SamplingParams params{.max_tokens = 4};
  const int32_t first =
      LLM(ModelFolder().path(), random_weights()).generate({{1}}, params)[0].tokens[0];
  const std::string other = std::to_string((first + 1) % ModelFolder::kVocabulary);
  const ModelFolder folder({{"eos_token_id", other}},
                           {{"eos_token_id", "[" + other + "," + std::to_string(first) + "]"}});
  LLM llm(folder.path(), random_weights());
  const Completion answer = llm.generate({{1}}, params)[0];
  EXPECT_EQ(answer.tokens, TokenIds{first});
  EXPECT_EQ(to_string(answer.finish), "stop");
  EXPECT_EQ(llm.generate({{1}}, {.max_tokens = 4, .ignore_eos = true})[0].tokens.size(), 4);
}

TEST_P(LlmTest, AProfileCoversTheExplainedOpsAndCountsExperts) {
  ModelOptions options = random_weights();
  options.quantize = Format::nvfp4;
  LLM llm(ModelFolder().path(), options);
  const std::vector<OpTime> alone = llm.profile_decode(1, 0);
  EXPECT_TRUE(
      std::ranges::equal(alone, llm.explain().step.ops, {}, &OpTime::kernel, &OpReport::kernel));
  for (const OpTime& time : alone) EXPECT_EQ(time.experts_used, time.op == "moe" ? 2 : 0);

  const std::vector<OpTime> batch = llm.profile_decode(30, 70);
  const int64_t used = std::ranges::find(batch, "moe", &OpTime::op)->experts_used;
  EXPECT_GE(used, 6);
  EXPECT_LE(used, 8);
}

TEST_P(LlmTest, ProgressReachesItsTotalAndMayStopTheLoad) {
  const ModelFolder folder;
  ModelOptions options = random_weights();
  int64_t left = -1;
  options.progress = [&](int64_t done, int64_t total) { left = total - done; };
  const LLM llm(folder.path(), options);
  EXPECT_EQ(left, 0);

  options.progress = [](int64_t, int64_t) { throw std::domain_error("stop"); };
  EXPECT_THROW(LLM(folder.path(), options), std::domain_error);
}

TEST_P(LlmTest, AModelLargerThanMemoryIsRefusedBeforeLoading) {
  const ModelFolder folder({{"hidden_size", "65536"}, {"moe_intermediate_size", "1048576"}}, {});
  ModelOptions options = random_weights();
  options.progress = [](int64_t, int64_t) { ADD_FAILURE() << "began to load"; };
  EXPECT_REFUSED(LLM(folder.path(), options), "needs", "of weights", "of KV cache", "free");
}

TEST(Llm, UnimplementedOptionsAreRefusedByName) {
  const ModelFolder folder;
  const auto explain = [&](const ModelOptions& options) {
    explain_model(folder.path(), options, 1, "cpu");
  };
  EXPECT_REFUSED(explain({.kv_cache_dtype = "int3"}), "kv_cache_dtype", "int3");
  EXPECT_REFUSED(explain({.tensor_parallel_size = 0}), "tensor_parallel_size", "1 to 4", "0");
  EXPECT_REFUSED(LLM(folder.path(), {.random_weights = true, .tensor_parallel_size = 2}),
                 "connect_ranks");
  EXPECT_REFUSED(LLM(folder.path(), {.device = "tpu"}), "device", "tpu");
}

}  // namespace
}  // namespace nybble
