#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "engine/answer.h"
#include "engine/cache.h"
#include "engine/step.h"

namespace nybble::engine {

// Decides what each step computes. Plain host logic.
//
// A step serves the running requests, oldest first, and then admits waiting ones in order of
// arrival. A request that needs a page takes it from the youngest, who waits and later computes
// again what the cache has lost. So the oldest running request is never held up for long, and every
// request becomes the oldest in time.
//
// `schedule` may run one step ahead of `complete`.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity) : capacity_(capacity), cache_(capacity) {}

  RequestId add(Answer answer);
  // These two do nothing if the request is gone.
  void remove(RequestId request);
  void allow(RequestId request, TokenMask mask);

  // The next step; empty if every request is waiting for the step before, or for a mask.
  Step schedule();
  // Takes a step's results, and returns the tokens of the requests that are still open.
  std::vector<NewToken> complete(const Step& step, const StepResult& result);

  bool empty() const { return running_.empty() && waiting_.empty(); }
  EngineStats stats() const;
  // For when the device's state has been overwritten. No request may be running.
  void forget_prefixes() { cache_ = Cache(capacity_); }

 private:
  using Clock = std::chrono::steady_clock;

  struct Sequence {
    Answer answer;
    Clock::time_point arrival = Clock::now();
    Holding holding;
    int64_t admission = 0;  // 0 while it waits.
    // The places, ascending, where it leaves a snapshot of its recurrent state.
    std::vector<int64_t> snapshots;
    int64_t shareable_tokens = 0;  // Its whole blocks at admission, short of the last token.
    // Of its first admission.
    std::optional<int64_t> cached_tokens;
    double queued_seconds = 0;
  };
  using Queue = std::map<RequestId, Sequence>;

  // A step in the making, and what is left of its limits.
  struct Draft {
    Step step;
    int64_t tokens = 0;
    int64_t logit_rows = 0;
    int64_t logit_edits = 0;
  };

  Sequence* find(RequestId request);
  bool continue_running(Draft& draft);
  void admit_waiting(Draft& draft);
  bool prepare(Sequence& sequence);
  Cache::Shortage add_span(Draft& draft, Queue::iterator entry, int64_t later_sequences,
                           int64_t spare_pages);
  void preempt_youngest();

  Capacity capacity_;
  Cache cache_;
  Queue running_;
  Queue waiting_;
  RequestId next_id_ = 0;
  int64_t admissions_ = 0;
  EngineStats totals_;
};

}  // namespace nybble::engine
