#include "engine/request.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <string>
#include <string_view>

#include "core/error.h"

namespace nybble::engine {
namespace {

// Below this, dividing by the temperature could overflow, and the result is greedy anyway.
constexpr float kMinTemperature = 1e-5F;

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
}

void check_vocabulary(std::string_view field, const TokenIds& ids, int64_t vocabulary) {
  for (const int32_t id : ids) {
    require(id >= 0 && id < vocabulary, "{}: token id {} is outside the vocabulary of {}", field,
            id, vocabulary);
  }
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
                          .min_p = number("min_p", 0)};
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
  require(!params.masked && !params.logprobs && !params.prompt_logprobs && params.min_tokens == 0 &&
              params.logit_bias.empty() && params.allowed_token_ids.empty() &&
              params.presence_penalty == 0 && params.frequency_penalty == 0 &&
              params.repetition_penalty.value_or(1) == 1,
          "penalties, masks, logit_bias, min_tokens and logprobs are not implemented");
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
      .stop_ids = params.stop_token_ids};
  if (!params.ignore_eos) {
    request.stop_ids.insert(request.stop_ids.end(), defaults.stop_token_ids.begin(),
                            defaults.stop_token_ids.end());
  }
  return request;
}

}  // namespace nybble::engine
