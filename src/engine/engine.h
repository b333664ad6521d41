#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "engine/request.h"
#include "engine/scheduler.h"
#include "engine/step_runner.h"

namespace nybble::engine {

// A loaded model that serves requests; see LLM for what the calls do.
class Engine {
 public:
  // With `run_ahead`, a step is launched before the tokens of the one before are read, and decode
  // batches are padded. That pays where the device works while the host does.
  Engine(std::unique_ptr<StepRunner> runner, const Capacity& capacity, RequestRules rules,
         bool run_ahead);

  RequestId submit(const TokenIds& prompt, const SamplingParams& params);
  std::vector<NewToken> step();
  void cancel(RequestId request);
  void allow_tokens(RequestId request, TokenMask mask);
  bool has_requests() const;
  EngineStats stats() const;

  // Waits until a step may have something to do. False if it was asked to stop.
  bool wait_for_work(const std::stop_token& stop);
  // Every later step throws. For a fault that is noticed between steps.
  void inject_failure(const std::string& message);

  std::vector<Completion> generate(const std::vector<TokenIds>& prompts,
                                   const SamplingParams& params);
  Tensor logits(const TokenIds& ids, int64_t chunk_tokens);
  std::vector<OpTime> profile_decode(int64_t sequences, int64_t context);

 private:
  struct Launched {
    Step step;
    int turn = 0;
  };

  // Changes the scheduler, and wakes the thread that waits for work.
  template <class Change>
  auto change(const Change& change);
  std::vector<NewToken> advance();
  void check_alive() const;
  void require_idle(const char* call);
  // For calls that place their own tokens, anywhere in the pools.
  Cache take_over(const char* call);

  Capacity capacity_;
  RequestRules rules_;
  bool run_ahead_;

  std::recursive_mutex device_mutex_;  // Guards the next two. Taken before `mutex_`.
  std::unique_ptr<StepRunner> runner_;
  std::optional<Launched> in_flight_;

  mutable std::mutex mutex_;  // Guards the rest, and is never held while the device is awaited.
  std::condition_variable_any changed_;
  Scheduler scheduler_;
  bool may_progress_ = false;
  std::string failure_;  // After a step has failed, the caches and the scheduler disagree for good.
};

}  // namespace nybble::engine
