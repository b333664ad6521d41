#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/json.h"
#include "graph/ops/adjust_logits.h"
#include "graph/ops/sample.h"
#include "nybble/generation.h"

namespace nybble::engine {

// A request that has been checked, with all of its defaults filled in.
struct Request {
  TokenIds prompt;
  int64_t max_tokens = 0;  // At least 1, and within the context.
  SampleSettings settings;
  uint64_t seed = 0;
  TokenIds stop_ids;  // Sorted.
  int64_t min_tokens = 0;
  Penalties penalties;
  std::vector<std::pair<int32_t, float>> logit_bias;
  std::shared_ptr<const TokenMask> allowed;  // Null allows all.
  bool masked = false;
  std::optional<int64_t> logprobs;
  std::optional<int64_t> prompt_logprobs;
  std::string cache_salt;
};

// The model's sampling settings, and the stop ids of both files.
SamplingParams read_sampling_defaults(const Json& config, const Json& generation_config);

// Knows what one loaded model accepts.
struct RequestRules {
  int64_t vocabulary = 0;
  int64_t context = 0;
  SamplingParams defaults;

  void check_ids(const TokenIds& ids) const;
  Request make_request(const TokenIds& prompt, const SamplingParams& params) const;
};

}  // namespace nybble::engine
