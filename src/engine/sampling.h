#pragma once

// Two small graphs that follow a step on its stream, but only if one of its spans asks for them.

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/mirror.h"
#include "engine/step.h"
#include "runtime/executor.h"

namespace nybble::engine {

// A step that has been queued, and its arrays on the device.
struct QueuedStep {
  const Step& step;
  int64_t logit_rows = 0;  // Padding included.
  int turn = 0;
  const void* logits = nullptr;
  const void* settings = nullptr;
  const void* earlier_tokens = nullptr;
  void* tokens = nullptr;
  Stream stream = nullptr;
};

struct SamplingSetup {
  std::shared_ptr<Backend> backend;
  std::span<const KernelEntry> kernels;
  Capacity capacity;
  int64_t vocabulary = 0;
};

// Samples a step's tokens again, from logits with the spans' adjustments.
class Adjuster {
 public:
  explicit Adjuster(const SamplingSetup& setup);
  static int64_t device_bytes(const Capacity& capacity, int64_t vocabulary);

  void launch(const QueuedStep& queued);

 private:
  int64_t mask_words_;
  Executor executor_;
  Mirror<AdjustSettings> settings_;
  Mirror<int32_t> newest_;
  Mirror<LogitEdit> edits_;
  Mirror<uint32_t> masks_;
};

// Works out the log-probabilities that the spans ask for.
class Scorer {
 public:
  explicit Scorer(const SamplingSetup& setup);

  void launch(const QueuedStep& queued);
  // By logit row, once the turn's step has run. Empty if it asked for none.
  std::vector<Logprobs> read(int turn) const;

 private:
  Executor executor_;
  Mirror<int32_t> ids_;
  Mirror<int32_t> counts_;
  Mirror<float> values_;
  Mirror<int32_t> ranked_;
  std::array<int64_t, kTurns> rows_{};
};

}  // namespace nybble::engine
