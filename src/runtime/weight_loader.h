#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/backend.h"
#include "runtime/compiled_graph.h"

namespace nybble {

// Called on the loading thread. It may throw to cancel.
using LoadProgress = std::function<void(int64_t done_bytes, int64_t total_bytes)>;

struct LoadedWeights {
  Memory memory;
  std::vector<const std::byte*> addresses;  // In the order of the packed weights.
};

// Reads, packs and places the weights, all in one allocation. They are ready when it returns.
// Refuses, before it reads anything, what does not fit the device's free memory.
LoadedWeights load_weights(std::span<const Weight> weights, std::span<const PackedWeight> packed,
                           std::shared_ptr<const WeightSource> source, Backend& backend,
                           const LoadProgress& progress = {});

}  // namespace nybble
