#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "graph/ops/adjust_logits.h"
#include "graph/ops/sample.h"
#include "nybble/generation.h"

namespace nybble::engine {

constexpr int32_t kNoUnit = -1;

// What AdjustLogitsOp does to one row.
struct Adjustment {
  Penalties penalties;
  std::vector<LogitEdit> edits;
  std::optional<int32_t> newest;  // An id of the step before, which `edits` do not count yet.
  std::shared_ptr<const TokenMask> mask;
};

// One sequence's part of a step.
struct Span {
  RequestId request = 0;
  int64_t admission = 0;  // Tells the request's stays in the cache apart.
  int64_t first_position = 0;
  TokenIds ids;  // An id below zero stands for a token of the step before; see FeedTokensOp.

  std::vector<int32_t> pages;
  std::vector<int32_t> window_pages;  // kNoUnit where the window has passed.
  int32_t read_slot = kNoUnit;
  int32_t write_slot = kNoUnit;
  bool leaves_snapshot = false;  // No later span writes to `write_slot`.

  // The last this many rows get logits and a token, which is -1 if the logits are not finite.
  int64_t logit_rows = 0;
  // Whether the last row's token continues the answer. The next three fields are for that row.
  bool answers = false;
  SampleSettings settings;
  std::optional<Adjustment> adjustment;
  std::optional<int64_t> logprobs;
  // The tokens of the prompt that follow the first logit rows, to be scored.
  TokenIds scored_ids;
  int64_t prompt_logprobs = 0;

  int64_t end_position() const { return first_position + std::ssize(ids); }
};

// Logit rows are numbered through the spans, in order.
using Step = std::vector<Span>;

// By logit row.
struct StepResult {
  std::span<const int32_t> tokens;
  std::vector<Logprobs> logprobs;  // Up to the last row that asked for any.
};

struct Capacity {
  int64_t context = 0;  // At most what the pages hold, so a request that is alone always fits.
  int64_t pages = 0;
  int64_t window = 0;        // The longest of the layers that have one.
  int64_t window_pages = 0;  // For those layers: enough for a window and a step, at least.
  int64_t slots = 0;         // For recurrent layers, if there are any: more than `sequences`.
  int64_t sequences = 0;     // In one step; at most step_tokens.
  int64_t step_tokens = 0;
  int64_t logit_rows = 0;   // In one step; at least `sequences`.
  int64_t logit_edits = 0;  // In one step; at least the vocabulary.
  bool prefix_caching = false;
};

}  // namespace nybble::engine
