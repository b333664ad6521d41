#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "engine/engine.h"
#include "engine/runner.h"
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
  int ranks = 1;

  // A step that reads `tokens` tokens of one sequence and samples the next.
  Sizes sizes_of_step(int64_t tokens) const;
  // Shrinks the capacity to the free memory, or refuses.
  void fit(const ModelOptions& options, int64_t free_bytes);
  Engine load(std::shared_ptr<Backend> backend, const LoadProgress& progress, bool run_ahead) const;

  // The two halves of `load`, for a model whose steps run in other processes.
  std::unique_ptr<StepRunner> load_runner(std::shared_ptr<Backend> backend,
                                          const LoadProgress& progress, bool run_ahead,
                                          std::shared_ptr<Communicator> communicator = {}) const;
  Engine engine_with(std::unique_ptr<StepRunner> runner, bool run_ahead) const;
};

// One rank's share of the model. Without a rank: the whole model, or if the options split it, the
// share of rank 0, which is the largest.
StepGraph build_share(const Checkpoint& checkpoint, const ModelOptions& options,
                      std::optional<int> rank = {});

PlannedModel plan_model(StepGraph step, const Checkpoint& checkpoint, const ModelOptions& options,
                        const Device& device, std::span<const KernelEntry> kernels);

// What one page takes in all layers together.
int64_t page_bytes(const Graph& graph);

}  // namespace nybble::engine
