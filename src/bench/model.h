#pragma once

// Times a language model through the engine, scheduling and sampling included.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "nybble/llm.h"

namespace nybble::bench {

struct ModelSettings {
  int64_t context = 1024;  // Random tokens in each prompt.
  int64_t batch = 1;
  int64_t steps = 64;                // Decode steps to time.
  std::optional<float> temperature;  // Unset: the model's own.
  bool profile = false;
  std::function<void()> between_steps = [] {};  // May throw to stop the run.
};

struct ModelResult {
  ModelInfo info;
  std::string activations;
  double load_seconds = 0;
  int64_t weight_bytes = 0;
  int64_t peak_resident_bytes = 0;  // Of the whole process, up to the end of the load.
  double read_bytes_per_second = 0;
  double prefill_tokens_per_second = 0;
  double step_microseconds = 0;  // The mean.
  double median_step_microseconds = 0;
  double step_bytes = 0;  // The weights and the cache that a decode step must read.
  double floor_microseconds = 0;
  double experts_touched = 0;  // Distinct ones in a step; the mean over the layers.
  double experts_touched_if_uniform = 0;
  std::vector<OpTime> profile;
};

// The limits in `options` are replaced by what the settings need.
ModelResult run_model(const std::string& folder, ModelOptions options,
                      const ModelSettings& settings);

}  // namespace nybble::bench
