#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "nybble/llm.h"

namespace nybble {

inline Checkpoint random_checkpoint(const std::string& folder, const ModelOptions& options) {
  return Checkpoint::random(folder, options.only_experts ? std::nullopt : options.quantize);
}

inline Checkpoint checkpoint_to_load(const std::string& folder, const ModelOptions& options) {
  return options.random_weights ? random_checkpoint(folder, options) : Checkpoint::open(folder);
}

}  // namespace nybble
