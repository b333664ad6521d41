#pragma once

#include "engine/engine.h"
#include "nybble/llm.h"

namespace nybble {

// For the step loop, and for tests that inject a fault.
engine::Engine& engine_of(LLM& llm);

}  // namespace nybble
