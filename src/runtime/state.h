#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"
#include "runtime/backend.h"

namespace nybble {

// A number for each kind of state: the bytes of one unit, or a count of units.
struct StateAmounts {
  int64_t paged = 0;     // A unit is a page of kPageTokens positions, kept for good.
  int64_t windowed = 0;  // A unit is such a page, needed only while it is inside the window.
  int64_t fixed = 0;     // A unit is one sequence's slot, or a snapshot of it.
};

// What one unit of each kind takes, over all of the graph's nodes.
StateAmounts state_unit_bytes(const Graph& graph);

// A pool for each node that declares state. The contents start undefined. Copies share the memory.
class StatePools {
 public:
  StatePools() = default;
  StatePools(const Graph& graph, const StateAmounts& units, Backend& backend);

  void* pool(size_t node) const;  // Null if the node has none.

 private:
  Memory memory_;
  std::vector<int64_t> offsets_;
};

}  // namespace nybble
