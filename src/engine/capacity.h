#pragma once

#include <cstdint>

#include "engine/step.h"
#include "nybble/llm.h"
#include "runtime/state.h"

namespace nybble::engine {

struct ModelSizes {
  int64_t context = 0;
  int64_t vocabulary = 0;
  int64_t window = 0;  // The longest of the layers that have one.
  bool is_recurrent = false;
};

// What the options ask for, with the device's defaults, before memory has its say.
Capacity wanted_capacity(const ModelOptions& options, const ModelSizes& model, DeviceKind device);

struct MemoryNeeds {
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;
  StateAmounts unit_bytes;
};

// Shrinks what the options left open until it fits, with a warning if the context must. Throws,
// with both sizes, if that is not enough.
Capacity fit_capacity(Capacity wanted, const ModelOptions& options, const MemoryNeeds& needs,
                      int64_t free_bytes, DeviceKind device);

}  // namespace nybble::engine
