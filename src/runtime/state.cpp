#include "runtime/state.h"

#include "core/numeric.h"
#include "graph/op.h"
#include "runtime/allocate.h"
#include "runtime/memory_plan.h"

namespace nybble {
namespace {

int64_t StateAmounts::* field_of(StateKind kind) {
  if (kind == StateKind::paged) return &StateAmounts::paged;
  return kind == StateKind::windowed ? &StateAmounts::windowed : &StateAmounts::fixed;
}

}  // namespace

StateAmounts state_unit_bytes(const Graph& graph) {
  StateAmounts bytes;
  for (const Node& node : graph.nodes) {
    const StateNeed need = state_need(node);
    if (need.kind != StateKind::none) bytes.*field_of(need.kind) += need.unit_bytes;
  }
  return bytes;
}

StatePools::StatePools(const Graph& graph, const StateAmounts& units, Backend& backend) {
  int64_t total = 0;
  for (const Node& node : graph.nodes) {
    const StateNeed need = state_need(node);
    const int64_t bytes = element_count({units.*field_of(need.kind), need.unit_bytes});
    offsets_.push_back(bytes > 0 ? total : kAbsent);
    total += round_up(bytes, kBufferAlignment);
  }
  memory_ = allocate_or_refuse(backend, total, "the caches");
}

void* StatePools::pool(size_t node) const {
  return node < offsets_.size() && offsets_[node] != kAbsent ? memory_.get() + offsets_[node]
                                                             : nullptr;
}

}  // namespace nybble
