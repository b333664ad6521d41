#include "backends/cpu/team.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <limits>
#include <optional>
#include <thread>
#include <vector>

#include "core/error.h"

namespace nybble::cpu {
namespace {

constexpr size_t kCacheLineBytes = 64;

// Longer than the gaps between a step's loops, and far shorter than a time slice: a longer wait
// means that a thread is short of a core, and sleeping gives it ours.
constexpr std::chrono::microseconds kSpinTime{50};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// A thread that `may_yield` offers its core to others while it has no task, which is when losing
// it delays nobody.
uint32_t wait_for_change(const std::atomic<uint32_t>& word, uint32_t old, bool may_yield) {
  const auto start = std::chrono::steady_clock::now();
  while (word.load() == old) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > kSpinTime) break;
    if (may_yield && waited > kSpinTime / 10) std::this_thread::yield();
    relax();
  }
  word.wait(old);
  return word.load();
}

// One thread's run of tasks. The owner takes from the front, so that it streams through memory;
// threads that have finished their own take from the back.
class alignas(kCacheLineBytes) Share {
 public:
  void assign(int64_t begin, int64_t end) {
    bounds_.store(static_cast<uint64_t>(end << 32 | begin), std::memory_order_release);
  }

  std::optional<uint32_t> take(bool from_front) {
    uint64_t bounds = bounds_.load();
    while (true) {
      const auto begin = static_cast<uint32_t>(bounds);
      const auto end = static_cast<uint32_t>(bounds >> 32);
      if (begin == end) return std::nullopt;
      if (bounds_.compare_exchange_weak(bounds, from_front ? bounds + 1 : bounds - (1ULL << 32))) {
        return from_front ? begin : end - 1;
      }
    }
  }

 private:
  std::atomic<uint64_t> bounds_{0};
};

// Thread 0 leads: it posts loops and works on them, and the others help.
class Team {
 public:
  explicit Team(int threads) : shares_(threads) {}

  void run(int64_t tasks, const std::function<void(int64_t)>& body) {
    body_ = &body;
    unfinished_.store(tasks, std::memory_order_relaxed);
    const int64_t threads = std::ssize(shares_);
    for (int64_t i = 0; i < threads; ++i) {
      shares_[i].assign(ceil_div(tasks * i, threads), ceil_div(tasks * (i + 1), threads));
    }
    announce();
    work(0);
    for (uint32_t left = unfinished_; left != 0;) left = wait_for_change(unfinished_, left, false);
  }

  // Returns once the team is dismissed.
  void help() {
    const size_t thread = ++helpers_;
    for (uint32_t seen = 0; !dismissed_;) {
      seen = wait_for_change(announcements_, seen, true);
      work(thread);
    }
  }

  void dismiss() {
    dismissed_ = true;
    announce();
  }

 private:
  void announce() {
    ++announcements_;
    announcements_.notify_all();
  }

  // A loop cannot end while a task is taken and not yet counted. So `body_`, read after taking a
  // task, is that task's, however late this thread has come.
  void work(size_t thread) {
    uint32_t finished = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(thread + i) % shares_.size()];
      for (; const auto task = share.take(i == 0); ++finished) (*body_)(*task);
    }
    if (finished != 0 && unfinished_.fetch_sub(finished) == finished && thread != 0) {
      unfinished_.notify_one();
    }
  }

  std::vector<Share> shares_;
  alignas(kCacheLineBytes) std::atomic<uint32_t> announcements_{0};
  const std::function<void(int64_t)>* body_ = nullptr;
  std::atomic<bool> dismissed_{false};
  std::atomic<size_t> helpers_{0};
  alignas(kCacheLineBytes) std::atomic<uint32_t> unfinished_{0};
};

thread_local Team* led_team = nullptr;

}  // namespace

void with_team(int threads, const std::function<void()>& work) {
  if (threads == 1 || led_team != nullptr) return work();
  Team team(threads);
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  {
#pragma omp master
    {
      led_team = &team;
      try {
        work();
      } catch (...) {
        failure = std::current_exception();
      }
      led_team = nullptr;
      team.dismiss();
    }
    team.help();
  }
  if (failure) std::rethrow_exception(failure);
}

void run_tasks(int threads, int64_t tasks, const std::function<void(int64_t)>& body) {
  constexpr int64_t kMaxTasks = std::numeric_limits<int32_t>::max();
  require(tasks <= kMaxTasks, "a CPU kernel takes at most {} tasks, found {}", kMaxTasks, tasks);
  if (threads == 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
  } else if (led_team != nullptr) {
    led_team->run(tasks, body);
  } else {
    with_team(threads, [&] { led_team->run(tasks, body); });
  }
}

}  // namespace nybble::cpu
