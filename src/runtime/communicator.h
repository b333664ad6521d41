#pragma once

#include <cstdint>

#include "runtime/kernel.h"

namespace nybble {

// One rank's way to the devices of the others. Every rank makes the same calls in the same order.
// Like a launch, a call on a GPU only enqueues work, and can be recorded.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Every rank gets the same bits.
  virtual void sum(const void* x, void* total, int64_t count, DType dtype, Stream stream) = 0;
  // `parts` has a part for each rank, of which the caller has filled its own.
  virtual void gather(void* parts, int64_t part_bytes, Stream stream) = 0;
};

}  // namespace nybble
