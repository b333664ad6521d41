#pragma once

#include <cstdint>
#include <vector>

#include "engine/step.h"
#include "nybble/report.h"

namespace nybble::engine {

// Runs steps in order, on one device or on the ranks of a split model. Two may be queued at once.
class StepRunner {
 public:
  virtual ~StepRunner() = default;

  // Queues a step, and returns its turn.
  virtual int launch(const Step& step) = 0;
  // Waits for the turn's step. Valid until the next launch.
  virtual StepResult result(int turn) = 0;
  // Waits for the latest step, and copies its first rows of logits to the host.
  virtual void read_logits(int64_t rows, float* logits) = 0;
  // Runs a decode step op by op.
  virtual std::vector<OpTime> profile(const Step& step) = 0;
};

}  // namespace nybble::engine
