#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "engine/request.h"
#include "engine/step.h"

namespace nybble::engine {

// Decides what each step computes, and who holds which page. Plain host logic.
//
// Requests are served in order of arrival. Those that hold pages are always the oldest, and one
// that needs a page takes it from the youngest, who later computes its cache again. So the oldest
// request is never held up, and every request becomes the oldest in time.
//
// `schedule` may run one step ahead of `complete`. Steps execute in order, so a page may be handed
// on while a step that uses it is still queued.
class Scheduler {
 public:
  explicit Scheduler(const Capacity& capacity);

  RequestId add(Request request);
  void remove(RequestId request);  // Does nothing if it is gone.

  // The next step; empty if every request is waiting for the step before.
  Step schedule();
  // Takes the tokens that a step sampled, and returns those whose requests are still open.
  std::vector<NewToken> complete(const Step& step, std::span<const int32_t> sampled);

  bool empty() const { return sequences_.empty(); }
  int64_t free_pages() const { return std::ssize(free_pages_); }

 private:
  struct Sequence {
    TokenIds tokens;  // The prompt, then the answer, whose newest id may stand for one to come.
    int64_t max_length = 0;
    int64_t cached = 0;  // How many tokens have been scheduled into `pages`.
    std::vector<int32_t> pages;
    SampleSettings settings;
    std::mt19937_64 random;
    TokenIds stop_ids;
  };
  using Queue = std::map<RequestId, Sequence>;

  bool reserve_pages(Queue::iterator entry, int64_t older_sequences);
  void release_pages(Sequence& sequence);

  Capacity capacity_;
  Queue sequences_;
  std::vector<int32_t> free_pages_;  // A stack, so that a light load touches little memory.
  RequestId next_id_ = 0;
};

}  // namespace nybble::engine
