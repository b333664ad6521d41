#pragma once

// What a language model is asked, and what it answers. Text is the caller's job.

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "nybble/export.h"

namespace nybble {

using TokenIds = std::vector<int32_t>;
using RequestId = int64_t;

// A field that is left unset takes its value from the model's generation_config.json.
struct SamplingParams {
  std::optional<float> temperature;   // 0 is greedy.
  std::optional<int64_t> top_k;       // 0 or -1 keeps all.
  std::optional<float> top_p;         // In (0, 1].
  std::optional<float> min_p;         // In [0, 1].
  std::optional<uint64_t> seed;       // Unset: a fresh one for each request.
  std::optional<int64_t> max_tokens;  // The end of the context always stops a request.
  TokenIds stop_token_ids;            // Beside the model's own.
  bool ignore_eos = false;            // Run past the model's own stop ids.
};

enum class FinishReason : uint8_t {
  none,
  stop,
  length,
  error,  // The logits were not finite.
};

NYBBLE_API std::string_view to_string(FinishReason reason);

struct NewToken {
  RequestId request = 0;
  int32_t token = -1;  // The stop id itself with `stop`; -1 with `error`.
  FinishReason finish = FinishReason::none;
};

struct Completion {
  TokenIds tokens;  // The stop id, if any, is the last.
  FinishReason finish = FinishReason::none;
};

}  // namespace nybble
