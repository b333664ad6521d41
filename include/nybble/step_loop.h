#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "nybble/export.h"
#include "nybble/generation.h"
#include "nybble/llm.h"

namespace nybble {

struct StepNews {
  std::vector<NewToken> tokens;      // Oldest first.
  std::vector<int64_t> step_tokens;  // How many tokens each step computed.
};

// Runs a model's steps on a thread of its own, for a server. Requests come and go through the LLM,
// which must outlive the loop, and whose `step` nobody else may call meanwhile.
class NYBBLE_API StepLoop {
 public:
  explicit StepLoop(LLM& llm);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  ~StepLoop();  // Waits for the current step.

  // A file descriptor, for poll or an event loop, that is readable while `take` has news.
  int descriptor() const;
  // What the steps since the last call produced. Never waits. Once a step has failed and the tokens
  // before it have been taken, it throws: no open request will get another token.
  StepNews take();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nybble
