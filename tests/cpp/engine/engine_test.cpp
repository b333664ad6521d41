#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <set>
#include <span>

#include "api/devices.h"
#include "engine/model_folder.h"
#include "engine/planned_model.h"
#include "support/on_each_device.h"
#include "support/refusals.h"

namespace nybble::engine {
namespace {

using test::ModelFolder;

TokenIds random_prompt(int64_t length, uint32_t seed) {
  std::mt19937 random(seed);
  TokenIds ids(length);
  for (int32_t& id : ids) id = static_cast<int32_t>(random() % ModelFolder::kVocabulary);
  return ids;
}

class EngineTest : public test::OnEachDevice {
 protected:
  // Dense, since rounding may send a token of a random mixture to another expert.
  Engine load(ModelOptions options, bool run_ahead = true) const {
    const ModelFolder folder({{"architectures", R"(["Qwen3ForCausalLM"])"}}, {});
    options.activations = ActivationMode::full;
    const std::shared_ptr<Backend> backend = Context(GetParam()).backend();
    const Device& device = backend->device();
    const Checkpoint checkpoint = Checkpoint::random(folder.path());
    PlannedModel planned = plan_model(build_share(checkpoint, options), checkpoint, options, device,
                                      kernels_for(device.kind));
    planned.fit(options, backend->free_bytes());
    return planned.load(backend, {}, run_ahead);
  }

  // Each token must have the largest logit, up to rounding, when its sequence is scored alone.
  void expect_greedy(Engine& engine, TokenIds ids, const TokenIds& answer) const {
    const float tolerance = GetParam() == "cpu" ? 0.01F : 0.1F;  // The logits' deviation is 1.
    const size_t prompt_length = ids.size();
    ids.insert(ids.end(), answer.begin(), answer.end());
    const Tensor logits = engine.logits(ids, 0);
    for (size_t i = prompt_length; i < ids.size(); ++i) {
      const std::span row(logits.as<float>() + (i - 1) * ModelFolder::kVocabulary,
                          ModelFolder::kVocabulary);
      ASSERT_GE(row[ids[i]], std::ranges::max(row) - tolerance) << "position " << i;
    }
  }
};
NYBBLE_TEST_ON_EACH_DEVICE(EngineTest);

TEST_P(EngineTest, ARaggedBatchDecodesAsEachSequenceWouldAlone) {
  std::vector<TokenIds> prompts;
  for (const int length : {1, 63, 64, 250, 7, 130, 20})
    prompts.push_back(random_prompt(length, length));
  for (const bool run_ahead : {false, true}) {
    Engine engine = load({.max_sequences = 5, .max_step_tokens = 48}, run_ahead);
    const std::vector<Completion> answers = engine.generate(prompts, {.max_tokens = 20});
    for (size_t i = 0; i < prompts.size(); ++i) {
      EXPECT_EQ(answers[i].tokens.size(), 20);
      EXPECT_EQ(answers[i].finish, FinishReason::length);
      expect_greedy(engine, prompts[i], answers[i].tokens);
    }
  }
}

TEST_P(EngineTest, RequestsThatOutgrowThePoolAllFinish) {
  Engine engine = load({.kv_cache_tokens = 512});
  std::vector<TokenIds> prompts(6);
  for (size_t i = 0; i < prompts.size(); ++i) prompts[i] = random_prompt(50, i);
  const std::vector<Completion> answers = engine.generate(prompts, {.max_tokens = 150});
  for (size_t i = 0; i < prompts.size(); ++i) {
    EXPECT_EQ(answers[i].tokens.size(), 150);
    expect_greedy(engine, prompts[i], answers[i].tokens);
  }
}

TEST_P(EngineTest, APromptLargerThanThePoolIsRefusedAndTheNextAnswered) {
  Engine engine = load({.kv_cache_tokens = 1024});
  EXPECT_REFUSED(engine.generate({{1}, random_prompt(2000, 0)}, {}), "2000", "1024");
  EXPECT_FALSE(engine.has_requests());
  EXPECT_EQ(engine.generate({random_prompt(10, 0)}, {.max_tokens = 3})[0].tokens.size(), 3);
}

TEST_P(EngineTest, TheEndOfTheContextEndsAnAnswer) {
  Engine engine = load({.max_context = 70});
  const Completion answer = engine.generate({random_prompt(60, 0)}, {})[0];
  EXPECT_EQ(answer.tokens.size(), 10);
  EXPECT_EQ(answer.finish, FinishReason::length);
}

TEST_P(EngineTest, AStopIdEndsAnAnswerThoughTheNextStepIsUnderWay) {
  Engine engine = load({});
  SamplingParams params{.temperature = 1, .seed = 3, .max_tokens = 12};
  TokenIds expected = engine.generate({{5, 6}}, params)[0].tokens;
  params.stop_token_ids = {expected[6]};
  expected.erase(std::ranges::find(expected, expected[6]) + 1, expected.end());
  for (int repeat = 0; repeat < 2; ++repeat) {
    const Completion answer = engine.generate({{5, 6}}, params)[0];
    EXPECT_EQ(answer.tokens, expected);
    EXPECT_EQ(answer.finish, FinishReason::stop);
  }
}

TEST_P(EngineTest, ACancelledRequestFallsSilentAndOthersGoOn) {
  Engine engine = load({});
  const RequestId cancelled = engine.submit(random_prompt(9, 1), {});
  const RequestId kept = engine.submit(random_prompt(9, 2), {.max_tokens = 10});
  EXPECT_REFUSED(engine.logits({1}, 0), "submitted requests");
  std::map<RequestId, TokenIds> received;
  while (engine.has_requests()) {
    for (const NewToken& token : engine.step()) received[token.request].push_back(token.token);
    if (received[cancelled].size() == 3) engine.cancel(cancelled);
  }
  EXPECT_EQ(received[cancelled].size(), 3);
  EXPECT_EQ(received[kept].size(), 10);
  expect_greedy(engine, random_prompt(9, 2), received[kept]);
}

TEST_P(EngineTest, SampledTokensFollowTheSoftmaxOfTheTopK) {
  constexpr int kDraws = 1000;
  constexpr float kTemperature = 0.5F;
  Engine engine = load({});
  const Tensor logits = engine.logits({7}, 0);
  std::multimap<float, int32_t, std::greater<>> ranked;
  for (int32_t id = 0; id < logits.count(); ++id) ranked.emplace(logits.as<float>()[id], id);
  const auto best = *ranked.begin();
  const auto second = *std::next(ranked.begin());

  for (uint64_t seed = 0; seed < kDraws; ++seed) {
    engine.submit({7}, {.temperature = kTemperature, .top_k = 2, .seed = seed, .max_tokens = 1});
  }
  std::multiset<int32_t> drawn;
  while (engine.has_requests()) {
    for (const NewToken& token : engine.step()) drawn.insert(token.token);
  }
  EXPECT_EQ(std::set(drawn.begin(), drawn.end()).size(), 2);
  const double expected = kDraws / (1 + std::exp((second.first - best.first) / kTemperature));
  EXPECT_NEAR(drawn.count(best.second), expected, 4 * std::sqrt(kDraws / 4));
}

}  // namespace
}  // namespace nybble::engine
