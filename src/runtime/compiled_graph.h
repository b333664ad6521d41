#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "graph/shapes.h"
#include "runtime/memory_plan.h"
#include "runtime/selection.h"

namespace nybble {

struct CompileOptions {
  ActivationMode activations = ActivationMode::automatic;
  bool language_model = false;  // Lets `automatic` mean int8 on the CPU.
  KernelOptions filter;
  Sizes typical_sizes;  // The sizes that the weights' layouts are chosen for; by default all 1.
};

// One array on the device: a weight, perhaps interleaved with its gate, in a layout.
struct PackedWeight {
  WeightId weight = kAbsent;
  WeightId gate = kAbsent;
  const Layout* layout = nullptr;
  int64_t bytes = 0;
};

PackedWeight packed_weight(const Graph& graph, const Node& node, const WeightUse& use);
// With each array aligned.
int64_t total_bytes(std::span<const PackedWeight> packed);

// A graph at concrete sizes.
struct Schedule {
  std::vector<Choice> choices;  // By node.
  std::vector<int64_t> value_bytes;
  MemoryPlan memory;
  std::vector<int64_t> counter_offsets;  // By node.
  int64_t counter_bytes = 0;
};

// A graph after the passes, with the layout of each weight settled. It needs only the description
// of a device: no back end and no weight data. The inputs and outputs keep their order and types.
class CompiledGraph {
 public:
  // `kernels` must outlive the result.
  CompiledGraph(Graph graph, Device device, std::span<const KernelEntry> kernels,
                CompileOptions options = {});

  const Graph& graph() const { return graph_; }
  const Device& device() const { return device_; }
  ActivationMode activations() const { return activations_; }  // Never `automatic`.
  const KernelOptions& kernel_options() const { return filter_; }

  const std::vector<PackedWeight>& packed_weights() const { return packed_; }
  // The index in packed_weights() of what a node is given at a weight position, or kAbsent.
  int32_t packed_index(size_t node, size_t slot) const { return packed_indices_[node][slot]; }
  int64_t weight_bytes() const { return total_bytes(packed_); }

  // Chooses the kernels and plans the memory.
  Schedule schedule(const Sizes& sizes) const;

 private:
  void settle_layouts(const Sizes& sizes);
  std::vector<Choice> choose_kernels(const Sizes& sizes,
                                     std::span<const int64_t> value_bytes) const;
  void check(const Sizes& sizes) const;

  Graph graph_;
  Device device_;
  std::span<const KernelEntry> kernels_;
  ActivationMode activations_;
  KernelOptions filter_;
  std::vector<PackedWeight> packed_;
  std::vector<std::vector<WeightUse>> uses_;  // By node.
  std::vector<std::vector<int32_t>> packed_indices_;
};

// One node of a graph at concrete sizes.
Problem make_problem(const Graph& graph, const Node& node, const Sizes& sizes, const Device& device,
                     ActivationMode activations);

}  // namespace nybble
