#include "runtime/memory_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/numeric.h"
#include "graph/ops/constant.h"
#include "graph/ops/reshape.h"

namespace nybble {
namespace {

// Hands out the lowest gap that fits. Few buffers are live at once, whatever the graph's depth.
class Arena {
 public:
  Place take(int64_t bytes, size_t last_node) {
    if (bytes == 0) return {};
    bytes = round_up(bytes, kBufferAlignment);
    int64_t offset = 0;
    for (const auto& [start, buffer] : live_) {
      if (start - offset >= bytes) break;
      offset = start + buffer.bytes;
    }
    live_[offset] = {.bytes = bytes, .last_node = last_node};
    peak_bytes_ = std::max(peak_bytes_, offset + bytes);
    return {.region = Place::Region::arena, .at = offset};
  }

  void release_after(size_t node) {
    std::erase_if(live_, [&](const auto& entry) { return entry.second.last_node <= node; });
  }

  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Buffer {
    int64_t bytes;
    size_t last_node;
  };

  std::map<int64_t, Buffer> live_;
  int64_t peak_bytes_ = 0;
};

// For each value, the value whose memory it is.
std::vector<ValueId> find_owners(const Graph& graph) {
  std::vector<ValueId> owners(graph.values.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (const Node& node : graph.nodes) {
    if (node.is<ReshapeOp>()) owners[node.outputs[0]] = owners[node.inputs[0]];
  }
  return owners;
}

}  // namespace

MemoryPlan plan_memory(const Graph& graph, std::span<const int64_t> value_bytes,
                       std::span<const NodeNeeds> needs) {
  const std::vector<ValueId> owners = find_owners(graph);
  std::vector<size_t> last_reader(graph.values.size());
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const ValueId input : graph.nodes[node].inputs) {
      if (input != kAbsent) last_reader[owners[input]] = node;
    }
  }

  MemoryPlan plan{.values = std::vector<Place>(graph.values.size())};
  for (int64_t i = 0; i < std::ssize(graph.inputs); ++i) {
    plan.values[graph.inputs[i]] = {.region = Place::Region::input, .at = i};
  }
  for (int64_t i = 0; i < std::ssize(graph.nodes); ++i) {
    if (!graph.nodes[i].is<ConstantOp>()) continue;
    plan.values[graph.nodes[i].outputs[0]] = {.region = Place::Region::constant, .at = i};
  }
  for (int64_t i = 0; i < std::ssize(graph.outputs); ++i) {
    Place& place = plan.values[owners[graph.outputs[i]]];
    if (place.region == Place::Region::nowhere) place = {.region = Place::Region::output, .at = i};
  }

  Arena arena;
  for (size_t node = 0; node < graph.nodes.size(); ++node) {
    for (const ValueId output : graph.nodes[node].outputs) {
      Place& place = plan.values[output];
      if (owners[output] != output) {
        place = plan.values[owners[output]];
      } else if (place.region == Place::Region::nowhere) {
        place = arena.take(value_bytes[output], last_reader[output]);
      }
    }
    plan.workspaces.push_back(arena.take(needs[node].workspace_bytes, node));
    if (!needs[node].runs_with_next) arena.release_after(node);
  }
  plan.arena_bytes = arena.peak_bytes();
  return plan;
}

}  // namespace nybble
