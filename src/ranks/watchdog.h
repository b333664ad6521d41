#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

namespace nybble::ranks {

// Calls `end_job` unless it is fed in time, and so bounds every wait: for a peer, inside MPI or
// NCCL, or for a GPU.
class Watchdog {
 public:
  Watchdog(double seconds, std::function<void()> end_job);

  void set_limit(double seconds);
  void feed() { hungry_ticks_ = 0; }

 private:
  void watch(const std::stop_token& stop);

  std::function<void()> end_job_;
  std::atomic<double> limit_seconds_;
  std::atomic<int64_t> hungry_ticks_{0};
  std::jthread thread_;
};

}  // namespace nybble::ranks
