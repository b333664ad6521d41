#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "engine/mirror.h"
#include "engine/sampling.h"
#include "engine/step.h"
#include "engine/step_graph.h"
#include "engine/step_runner.h"
#include "runtime/executor.h"

namespace nybble::engine {

// Runs steps on this process's device. Queued steps take turns with the buffers for inputs and
// tokens, and each finds the tokens of the step before in the other turn's.
class Runner final : public StepRunner {
 public:
  // Each shape of decode step is recorded once. With `pad_decode` there are only a few.
  Runner(Executor executor, const SamplingSetup& setup, bool pad_decode);

  // The device memory that a runner takes beside the weights, the executor's arena and the pools.
  static int64_t buffer_bytes(const Capacity& capacity, int64_t vocabulary);

  int launch(const Step& step) override;
  StepResult result(int turn) override;
  void read_logits(int64_t rows, float* logits) override;
  std::vector<OpTime> profile(const Step& step) override;

 private:
  struct Turn {
    Memory tokens;
    Memory host_tokens;
    std::unique_ptr<Event> done;
    std::map<Sizes, std::unique_ptr<Recording>> recordings;
  };

  // Moves on to the other turn, and sends the step's inputs.
  Addresses upload(const Step& step, const StepShape& shape);

  Executor executor_;
  std::shared_ptr<Backend> backend_;
  Capacity capacity_;
  bool pad_decode_;
  int64_t vocabulary_;
  std::shared_ptr<void> stream_;
  Mirror<std::byte> inputs_;
  Memory logits_;
  Adjuster adjuster_;
  Scorer scorer_;
  std::array<Turn, kTurns> turns_;
  int current_ = 0;
};

}  // namespace nybble::engine
