#include "runtime/memory_plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "graph/builder.h"
#include "graph/op.h"

namespace nybble {
namespace {

// Each node takes recent values at random; some are views and some have two outputs.
Graph random_graph(std::mt19937& random, int nodes) {
  GraphBuilder b;
  std::vector<ValueId> values{b.input("x", DType::f32, {{8}})};
  const auto pick = [&] {
    return values[values.size() - 1 - random() % std::min<size_t>(values.size(), 9)];
  };
  for (int i = 0; i < nodes; ++i) {
    const auto kind = random() % 3;
    if (kind == 0) values.push_back(b.reshape(pick(), {{8}}));
    if (kind == 1) values.push_back(b.add(pick(), pick()));
    if (kind == 2)
      std::ranges::copy(b.node(RmsNormOp{}, {pick(), pick()}), std::back_inserter(values));
  }
  b.output(values.back());
  b.output(values[random() % values.size()]);
  return b.finish();
}

// Plays a plan: every byte of the arena holds the id of its last writer, and every reader must find
// the id that it expects.
void expect_sound(const Graph& graph, const MemoryPlan& plan, std::span<const int64_t> value_bytes,
                  std::span<const NodeNeeds> needs) {
  std::vector<ValueId> arena(plan.arena_bytes);
  std::vector<ValueId> writer(graph.values.size());
  const auto bytes_at = [&](const Place& place, int64_t bytes) {
    if (place.region != Place::Region::arena) return std::span<ValueId>();
    EXPECT_EQ(place.at % kBufferAlignment, 0);
    EXPECT_LE(place.at + bytes, plan.arena_bytes);
    return std::span(arena).subspan(place.at, bytes);
  };
  const auto expect_intact = [&](ValueId id) {
    if (id == kAbsent) return;
    const auto bytes = bytes_at(plan.values[id], value_bytes[writer[id]]);
    EXPECT_EQ(std::ranges::count(bytes, writer[id]), std::ssize(bytes));
  };
  size_t first_running = 0;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const bool view = find_op(node.op).view;
    for (const ValueId id : node.outputs) {
      writer[id] = view ? writer[node.inputs[0]] : id;
      EXPECT_NE(plan.values[id].region, Place::Region::nowhere);
      if (!view) std::ranges::fill(bytes_at(plan.values[id], value_bytes[id]), id);
    }
    std::ranges::fill(bytes_at(plan.workspaces[index], needs[index].workspace_bytes), kAbsent);
    for (size_t running = first_running; running <= index; ++running) {
      std::ranges::for_each(graph.nodes[running].inputs, expect_intact);
      std::ranges::for_each(graph.nodes[running].outputs, expect_intact);
    }
    if (!needs[index].runs_with_next) first_running = index + 1;
  }
  for (const ValueId id : graph.outputs) EXPECT_NE(plan.values[id].region, Place::Region::arena);
}

TEST(MemoryPlan, NeverOverlapsWhatANodeNeeds) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const Graph graph = random_graph(random, 60);
    std::vector<int64_t> value_bytes(graph.values.size());
    std::vector<NodeNeeds> needs(graph.nodes.size());
    std::ranges::generate(value_bytes, [&] { return 1 + random() % 2000; });
    std::ranges::generate(needs, [&] {
      return NodeNeeds{static_cast<int64_t>(random() % 3 * 700), random() % 4 == 0};
    });
    expect_sound(graph, plan_memory(graph, value_bytes, needs), value_bytes, needs);
  }
}

TEST(MemoryPlan, DoesNotGrowWithDepth) {
  std::mt19937 random(1);
  const Graph graph = random_graph(random, 20000);
  const MemoryPlan plan = plan_memory(graph, std::vector<int64_t>(graph.values.size(), 1024),
                                      std::vector<NodeNeeds>(graph.nodes.size()));
  EXPECT_LE(plan.arena_bytes, (9 + 2) * 1024);
}

}  // namespace
}  // namespace nybble
