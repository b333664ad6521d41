#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "graph/builder.h"

namespace nybble::models {

// `automatic` is FP8 where the checkpoint declares that and stores the scales.
enum class KvCache : uint8_t { automatic, bf16, fp8 };

struct BuildOptions {
  std::optional<Format> quantize;
  bool only_experts = false;     // Limits `quantize` to the routed experts.
  bool quantize_inputs = false;  // Round each layer's input as the checkpoint declares.
  KvCache kv_cache = KvCache::automatic;
};

// One step of a ragged batch.
struct StepInputs {
  ValueId ids = kAbsent;  // i32 [T]
  RaggedBatch batch;
  ValueId logit_rows = kAbsent;  // i32 [R]
};

struct Model {
  std::string architecture;
  int64_t vocabulary = 0;
  int64_t layers = 0;
  int64_t max_context = 0;
  int64_t experts = 0;  // In each mixture of experts; 0 for a dense model.
  int64_t experts_per_token = 0;
  std::shared_ptr<const WeightSource> weights;  // The checkpoint's, and computed tables.
  ValueId logits = kAbsent;                     // f32 [R, vocabulary]
};

// Adds the checkpoint's forward pass to `graph`. Checks every tensor's shape, and reads none.
Model build_model(const Checkpoint& checkpoint, const BuildOptions& options,
                  const StepInputs& inputs, GraphBuilder& graph);

}  // namespace nybble::models
