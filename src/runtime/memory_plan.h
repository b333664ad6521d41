#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace nybble {

constexpr int64_t kBufferAlignment = 256;

// Where a value or a node's scratch lies during a run.
struct Place {
  enum class Region : uint8_t { nowhere, arena, input, output, constant };

  Region region = Region::nowhere;
  // An offset into the arena, the position among the graph's inputs or outputs, or a constant's
  // node.
  int64_t at = 0;
};

struct MemoryPlan {
  std::vector<Place> values;      // By ValueId.
  std::vector<Place> workspaces;  // By node.
  int64_t arena_bytes = 0;
};

// What the choice of a node's kernel adds to the graph.
struct NodeNeeds {
  int64_t workspace_bytes = 0;
  bool runs_with_next = false;
};

// Two buffers share bytes only if no node needs both. A view lies where its input does, and a node
// writes straight to the graph's output where it can; an output that is also an input or an earlier
// output has to be copied from its place.
MemoryPlan plan_memory(const Graph& graph, std::span<const int64_t> value_bytes,
                       std::span<const NodeNeeds> needs);

}  // namespace nybble
