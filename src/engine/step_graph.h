#pragma once

// The one graph that runs every step: token ids in, logits and sampled tokens out.

#include <cstdint>

#include "graph/shapes.h"
#include "models/model.h"

namespace nybble::engine {

struct StepGraph {
  enum Input : uint8_t {
    kIds,
    kPositions,
    kRowSequences,
    kSpans,
    kPageTable,
    kWindowPageTable,
    kStateSlots,
    kLogitRows,
    kSettings,
    kEarlierTokens,  // The step before's kTokens. It is the only input that the host does not send.
  };
  enum Output : uint8_t { kLogits, kTokens };

  Graph graph;
  models::Model model;
};

struct StepShape {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t table_pages = 0;         // The width of the page table.
  int64_t window_table_pages = 0;  // The same, or 0 if no layer has a window.
  int64_t logit_rows = 0;
  int64_t earlier_tokens = 0;

  Sizes sizes() const {
    return {tokens, sequences, table_pages, window_table_pages, logit_rows, earlier_tokens};
  }
};

StepGraph build_step_graph(const Checkpoint& checkpoint, const models::BuildOptions& options);

}  // namespace nybble::engine
