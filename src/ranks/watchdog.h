#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace nybble::ranks {

// Ends the process unless it is fed in time, and so bounds every wait: for a peer, inside MPI or
// NCCL, or for a GPU. The launcher then ends the other ranks.
class Watchdog {
 public:
  explicit Watchdog(double seconds);

  void set_limit(double seconds);
  void feed() { hungry_ticks_ = 0; }

 private:
  void watch(const std::stop_token& stop);

  std::atomic<double> limit_seconds_;
  std::atomic<int64_t> hungry_ticks_{0};
  std::jthread thread_;
};

}  // namespace nybble::ranks
