#include "engine/request.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/refusals.h"

namespace nybble::engine {
namespace {

RequestRules rules_for(const char* generation_config) {
  return {
      .vocabulary = 100,
      .context = 8,
      .defaults = read_sampling_defaults(Json::parse(R"({"eos_token_id": 45})", "config.json"),
                                         Json::parse(generation_config, "generation_config.json"))};
}

TEST(Request, StopsAtTheIdsOfBothFilesAndItsOwn) {
  const RequestRules rules = rules_for(R"({"eos_token_id": [45, 43]})");
  EXPECT_EQ(rules.make_request({1}, {.stop_token_ids = {9}}).stop_ids, (TokenIds{9, 43, 45}));
  EXPECT_EQ(rules.make_request({1}, {.stop_token_ids = {9}, .ignore_eos = true}).stop_ids,
            TokenIds{9});
}

TEST(Request, TakesUnsetFieldsFromTheGenerationConfig) {
  const RequestRules rules =
      rules_for(R"({"do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": 0.75,
                    "repetition_penalty": 1.25})");
  const Request request = rules.make_request({1, 2, 3}, {.top_k = -1});
  EXPECT_EQ(request.settings.temperature, 0.5F);
  EXPECT_EQ(request.settings.top_p, 0.75F);
  EXPECT_EQ(request.settings.top_k, 0);
  EXPECT_EQ(request.penalties.repetition, 1.25F);
  EXPECT_EQ(request.max_tokens, 5);
  EXPECT_NE(request.seed, rules.make_request({1}, {}).seed);
}

TEST(Request, IsGreedyUnlessTheModelAsksForSampling) {
  EXPECT_EQ(rules_for("{}").defaults.temperature, 0);
  EXPECT_EQ(rules_for(R"({"do_sample": false, "temperature": 0.7})").defaults.temperature, 0);
  EXPECT_EQ(rules_for(R"({"do_sample": true})").defaults.temperature, 1);
}

TEST(Request, BadPromptsAreRefusedWithBothNumbers) {
  const RequestRules rules = rules_for("{}");
  EXPECT_REFUSED(rules.make_request({}, {}), "at least 1", "found 0");
  EXPECT_REFUSED(rules.make_request(TokenIds(9), {}), "9 tokens", "context of 8");
  EXPECT_REFUSED(rules.make_request(TokenIds(8), {}), "no room");
  EXPECT_REFUSED(rules.make_request({1, 123}, {}), "123", "vocabulary of 100");
  EXPECT_REFUSED(rules.make_request({-1}, {}), "-1");
}

TEST(Request, BadSettingsAreRefusedByName) {
  const RequestRules rules = rules_for("{}");
  EXPECT_REFUSED(rules.make_request({1}, {.temperature = -1}), "temperature");
  EXPECT_REFUSED(rules.make_request({1}, {.temperature = NAN}), "temperature");
  EXPECT_REFUSED(rules.make_request({1}, {.top_k = -2}), "top_k");
  EXPECT_REFUSED(rules.make_request({1}, {.top_p = 0}), "top_p");
  EXPECT_REFUSED(rules.make_request({1}, {.min_p = 2}), "min_p");
  EXPECT_REFUSED(rules.make_request({1}, {.max_tokens = 0}), "max_tokens");
  EXPECT_REFUSED(rules.make_request({1}, {.stop_token_ids = {100}}), "stop_token_ids");
  EXPECT_REFUSED(rules.make_request({1}, {.max_tokens = 2, .min_tokens = 3}), "min_tokens");
  EXPECT_REFUSED(rules.make_request({1}, {.repetition_penalty = 0}), "repetition_penalty");
  EXPECT_REFUSED(rules.make_request({1}, {.frequency_penalty = NAN}), "frequency_penalty");
  EXPECT_REFUSED(rules.make_request({1}, {.logit_bias = {{191, -100}}}), "logit_bias", "191");
  EXPECT_REFUSED(rules.make_request({1}, {.allowed_token_ids = {-1}}), "allowed_token_ids");
  EXPECT_REFUSED(rules.make_request({1}, {.prompt_logprobs = 21}), "prompt_logprobs", "20");
  EXPECT_REFUSED(rules_for(R"({"top_p": 7})"), "generation_config.json: top_p");
}

}  // namespace
}  // namespace nybble::engine
