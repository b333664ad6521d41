#pragma once

#include <cstdint>
#include <vector>

#include "graph/ops/sample.h"
#include "nybble/generation.h"

namespace nybble::engine {

// One sequence's part of a step.
struct Span {
  RequestId request = 0;
  int64_t first_position = 0;
  TokenIds ids;  // An id below zero stands for a token of the step before; see FeedTokensOp.
  std::vector<int32_t> pages;
  int64_t logit_rows = 0;  // The last this many rows get logits and a sampled token.
  SampleSettings settings;

  int64_t end_position() const { return first_position + std::ssize(ids); }
};

// Logits and sampled tokens are numbered through the spans, in order.
using Step = std::vector<Span>;

struct Capacity {
  int64_t context = 0;  // At most what the pages hold, so a request that is alone always fits.
  int64_t pages = 0;
  int64_t sequences = 0;  // In one step; at most step_tokens.
  int64_t step_tokens = 0;
  int64_t logit_rows = 0;  // In one step; at least `sequences`.
};

}  // namespace nybble::engine
