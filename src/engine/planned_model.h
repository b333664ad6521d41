#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/engine.h"
#include "nybble/llm.h"

namespace nybble::engine {

// A model compiled for a device that need not be present. No weight has been read.
struct PlannedModel {
  models::Model model;
  CompiledGraph compiled;
  std::span<const KernelEntry> kernels;
  Capacity capacity;
  SamplingParams defaults;
  bool is_random = false;

  // A step that reads `tokens` tokens of one sequence and samples the next.
  Sizes sizes_of_step(int64_t tokens) const;
  // Shrinks the capacity to the free memory, or refuses.
  void fit(const ModelOptions& options, int64_t free_bytes);
  Engine load(std::shared_ptr<Backend> backend, const LoadProgress& progress, bool run_ahead) const;
};

PlannedModel plan_model(const Checkpoint& checkpoint, const ModelOptions& options,
                        const Device& device, std::span<const KernelEntry> kernels);

// What one page takes in all layers together.
int64_t page_bytes(const Graph& graph);

}  // namespace nybble::engine
