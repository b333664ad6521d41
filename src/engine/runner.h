#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/step.h"
#include "engine/step_graph.h"
#include "nybble/report.h"
#include "runtime/executor.h"

namespace nybble::engine {

// Runs steps on the device, in order. Two may be queued at once: each has a slot of its own for its
// inputs and tokens, and finds the tokens of the step before in the other slot.
class Runner {
 public:
  // Each shape of decode step is recorded once. With `pad_decode` there are only a few.
  Runner(Executor executor, std::shared_ptr<Backend> backend, const Capacity& capacity,
         bool pad_decode);

  // The device memory that a runner takes beside the weights, the executor's arena and the pages.
  static int64_t buffer_bytes(const Capacity& capacity, int64_t vocabulary);

  // Queues a step, and returns its slot.
  int launch(const Step& step);
  // Waits for the slot's step. Valid until the slot is used again.
  std::span<const int32_t> tokens(int slot);
  // Waits for the latest step, and copies its first rows of logits to the host.
  void read_logits(int64_t rows, float* logits);
  // Runs a decode step op by op.
  std::vector<OpTime> profile(const Step& step);

 private:
  struct Slot {
    Memory host_inputs;
    Memory inputs;
    Memory tokens;
    Memory host_tokens;
    std::unique_ptr<Event> done;
    std::map<Sizes, std::unique_ptr<Recording>> recordings;
  };

  // Moves on to the other slot, and sends the step's inputs there.
  Addresses upload(const Step& step, const StepShape& shape);

  Executor executor_;
  std::shared_ptr<Backend> backend_;
  Capacity capacity_;
  bool pad_decode_;
  int64_t vocabulary_;
  std::shared_ptr<void> stream_;
  Memory logits_;
  std::array<Slot, 2> slots_;
  int current_ = 0;
};

}  // namespace nybble::engine
