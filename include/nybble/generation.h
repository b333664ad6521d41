#pragma once

// What a language model is asked, and what it answers. Text is the caller's job.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "nybble/export.h"

namespace nybble {

using TokenIds = std::vector<int32_t>;
using RequestId = int64_t;
// Token t may be chosen if bit t % 32 of word t / 32 is set. Missing words allow nothing.
using TokenMask = std::vector<uint32_t>;

constexpr int64_t kMaxLogprobs = 20;

// A field that is left unset takes its value from the model's generation_config.json.
struct SamplingParams {
  std::optional<float> temperature;   // 0 is greedy.
  std::optional<int64_t> top_k;       // 0 or -1 keeps all.
  std::optional<float> top_p;         // In (0, 1].
  std::optional<float> min_p;         // In [0, 1].
  std::optional<uint64_t> seed;       // Unset: a fresh one for each request.
  std::optional<int64_t> max_tokens;  // The end of the context always stops a request.
  int64_t min_tokens = 0;             // No stop id is chosen before the answer has this many.
  TokenIds stop_token_ids;            // Beside the model's own.
  bool ignore_eos = false;            // Run past the model's own stop ids.

  std::optional<float> repetition_penalty;  // Above 0; on the tokens of the prompt and the answer.
  float presence_penalty = 0;               // In [-2, 2]; on the tokens of the answer.
  float frequency_penalty = 0;              // In [-2, 2]; for each time that the answer has one.
  std::vector<std::pair<int32_t, float>> logit_bias;
  TokenIds allowed_token_ids;  // Empty allows all.
  bool masked = false;         // Each token waits for a call of LLM::allow_tokens.

  // If set, the log-probability of each token comes with those of this many of the likeliest.
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;

  std::string cache_salt;  // Only requests with the same salt share cached prefixes.
};

enum class FinishReason : uint8_t {
  none,
  stop,
  length,
  error,  // The logits were not finite, or no token was allowed.
};

NYBBLE_API std::string_view to_string(FinishReason reason);

// Of the model's own distribution: before penalties, masks and temperature.
struct Logprobs {
  float logprob = 0;
  int32_t rank = 0;                            // 1 for the likeliest token.
  std::vector<std::pair<int32_t, float>> top;  // Tokens and log-probabilities, likeliest first.
};

struct NewToken {
  RequestId request = 0;
  int32_t token = -1;  // The stop id itself with `stop`; -1 with `error`.
  FinishReason finish = FinishReason::none;
  std::optional<Logprobs> logprobs;
  int64_t cached_tokens = 0;  // Of the prompt, that came from the prefix cache.
  double queued_seconds = 0;  // From the request's submission to its first step.
  // With a request's first token: an entry for each token of the prompt but the first.
  std::vector<Logprobs> prompt_logprobs;
};

struct Completion {
  TokenIds tokens;  // The stop id, if any, is the last.
  FinishReason finish = FinishReason::none;
  int64_t cached_tokens = 0;
  std::vector<Logprobs> logprobs;
  std::vector<Logprobs> prompt_logprobs;
};

struct EngineStats {
  int64_t running = 0;
  int64_t waiting = 0;
  double cache_usage = 0;  // The share of the fullest pool that running requests hold.

  // Totals since the model was loaded.
  int64_t computed_tokens = 0;
  int64_t preemptions = 0;
  int64_t prefix_queried_tokens = 0;
  int64_t prefix_hit_tokens = 0;
};

}  // namespace nybble
