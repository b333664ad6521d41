#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <random>
#include <string>
#include <string_view>

#include "core/error.h"

namespace nybble::engine {
namespace {

// Below this, dividing by the temperature could overflow, and the result is greedy anyway.
constexpr float kMinTemperature = 1e-5F;
// These keep a logit finite.
constexpr float kMaxRepetitionPenalty = 1e6F;
constexpr float kMaxBias = 1e6F;
constexpr size_t kMaxSaltBytes = 4096;

// `where` starts each message.
void check_ranges(const SamplingParams& params, std::string_view where) {
  const float temperature = params.temperature.value_or(1);
  const float top_p = params.top_p.value_or(1);
  const float min_p = params.min_p.value_or(0);
  const int64_t top_k = params.top_k.value_or(0);
  const int64_t max_tokens = params.max_tokens.value_or(1);
  require(std::isfinite(temperature) && temperature >= 0,
          "{}temperature: expected a number from 0 up, found {}", where, temperature);
  require(top_p > 0 && top_p <= 1, "{}top_p: expected a number above 0 and at most 1, found {}",
          where, top_p);
  require(min_p >= 0 && min_p <= 1, "{}min_p: expected a number from 0 to 1, found {}", where,
          min_p);
  require(top_k >= -1, "{}top_k: expected a count, or 0 or -1 for all, found {}", where, top_k);
  require(max_tokens >= 1, "{}max_tokens: expected at least 1, found {}", where, max_tokens);
  const float repetition = params.repetition_penalty.value_or(1);
  require(repetition >= 1 / kMaxRepetitionPenalty && repetition <= kMaxRepetitionPenalty,
          "{}repetition_penalty: expected a number from {} to {}, found {}", where,
          1 / kMaxRepetitionPenalty, kMaxRepetitionPenalty, repetition);
}

void check_vocabulary(std::string_view field, const TokenIds& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    require(id >= 0 && id < vocabulary, "{}: token id {} is outside the vocabulary of {}", field,
            id, vocabulary);
  }
}

void check_adjustments(const SamplingParams& params, int64_t vocabulary) {
  for (const auto& [name, penalty] : {std::pair("presence_penalty", params.presence_penalty),
                                      std::pair("frequency_penalty", params.frequency_penalty)}) {
    require(std::abs(penalty) <= 2, "{}: expected a number from -2 to 2, found {}", name, penalty);
  }
  for (const auto& [name, count] :
       {std::pair("logprobs", params.logprobs.value_or(0)),
        std::pair("prompt_logprobs", params.prompt_logprobs.value_or(0))}) {
    require(count >= 0 && count <= kMaxLogprobs, "{}: expected 0 to {}, found {}", name,
            kMaxLogprobs, count);
  }
  require(
      params.min_tokens >= 0 && params.min_tokens <= params.max_tokens.value_or(params.min_tokens),
      "min_tokens: expected 0 to max_tokens, found {}", params.min_tokens);
  for (const auto& [token, bias] : params.logit_bias) {
    check_vocabulary("logit_bias", {token}, vocabulary);
    require(std::abs(bias) <= kMaxBias, "logit_bias: expected a number from {} to {}, found {}",
            -kMaxBias, kMaxBias, bias);
  }
  check_vocabulary("allowed_token_ids", params.allowed_token_ids, vocabulary);
  require(params.cache_salt.size() <= kMaxSaltBytes,
          "cache_salt: expected at most {} bytes, found {}", kMaxSaltBytes,
          params.cache_salt.size());
}

std::shared_ptr<const TokenMask> mask_of(const TokenIds& allowed, int64_t vocabulary) {
  if (allowed.empty()) return nullptr;
  auto mask = std::make_shared<TokenMask>(mask_words(vocabulary));
  for (const int32_t id : allowed) (*mask)[id / 32] |= 1U << id % 32;
  return mask;
}

uint64_t fresh_seed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace

SamplingParams read_sampling_defaults(const Json& config, const Json& generation_config) {
  const auto number = [&](const char* name, double fallback) {
    return static_cast<float>(generation_config.get(name, fallback));
  };
  // As in transformers, a model that does not ask for sampling is greedy.
  const bool samples = generation_config.get("do_sample", generation_config.has("temperature"));
  SamplingParams defaults{.temperature = samples ? number("temperature", 1) : 0,
                          .top_k = generation_config.get<int64_t>("top_k", 0),
                          .top_p = number("top_p", 1),
                          .min_p = number("min_p", 0),
                          .repetition_penalty = number("repetition_penalty", 1)};
  check_ranges(defaults, "generation_config.json: ");
  TokenIds& stop_ids = defaults.stop_token_ids;
  for (const Json& file : {config, config["text_config"], generation_config}) {
    for (const int64_t id : file["eos_token_id"].as_list<int64_t>()) {
      if (id >= 0 && id <= std::numeric_limits<int32_t>::max() &&
          std::ranges::count(stop_ids, id) == 0) {
        stop_ids.push_back(static_cast<int32_t>(id));
      }
    }
  }
  return defaults;
}

void RequestRules::check_ids(const TokenIds& ids) const {
  require(!ids.empty(), "prompt: expected at least 1 token, found 0");
  require(std::ssize(ids) <= context, "prompt: its {} tokens do not fit the context of {}",
          ids.size(), context);
  check_vocabulary("prompt", ids, vocabulary);
}

Request RequestRules::make_request(const TokenIds& prompt, const SamplingParams& params) const {
  check_ids(prompt);
  const int64_t room = context - std::ssize(prompt);
  require(room > 0, "prompt: its {} tokens leave no room for an answer in the context of {}",
          prompt.size(), context);
  check_ranges(params, "");
  check_adjustments(params, vocabulary);
  check_vocabulary("stop_token_ids", params.stop_token_ids, vocabulary);

  const float temperature = params.temperature.value_or(*defaults.temperature);
  const int64_t top_k = params.top_k.value_or(*defaults.top_k);
  Request request{
      .prompt = prompt,
      .max_tokens = std::min(params.max_tokens.value_or(room), room),
      .settings = {.temperature = temperature < kMinTemperature ? 0 : temperature,
                   .top_k = top_k > 0 && top_k < vocabulary ? static_cast<float>(top_k) : 0,
                   .top_p = params.top_p.value_or(*defaults.top_p),
                   .min_p = params.min_p.value_or(*defaults.min_p)},
      .seed = params.seed ? *params.seed : fresh_seed(),
      .stop_ids = params.stop_token_ids,
      .min_tokens = params.min_tokens,
      .penalties = {.repetition = params.repetition_penalty.value_or(*defaults.repetition_penalty),
                    .presence = params.presence_penalty,
                    .frequency = params.frequency_penalty},
      .logit_bias = params.logit_bias,
      .allowed = mask_of(params.allowed_token_ids, vocabulary),
      .masked = params.masked,
      .logprobs = params.logprobs,
      .prompt_logprobs = params.prompt_logprobs,
      .cache_salt = params.cache_salt};
  if (!params.ignore_eos) {
    std::ranges::copy_if(defaults.stop_token_ids, std::back_inserter(request.stop_ids),
                         [&](int32_t id) { return id < vocabulary; });
  }
  std::ranges::sort(request.stop_ids);
  return request;
}

}  // namespace nybble::engine
