#include "ranks/watchdog.h"

#include <chrono>
#include <cstdio>
#include <utility>

namespace nybble::ranks {
namespace {

constexpr std::chrono::duration<double> kTick{0.05};

}  // namespace

Watchdog::Watchdog(double seconds, std::function<void()> end_job)
    : end_job_(std::move(end_job)),
      limit_seconds_(seconds),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::set_limit(double seconds) {
  feed();
  limit_seconds_ = seconds;
}

// It counts ticks and reads no clock, so a job that was suspended as a whole may go on.
void Watchdog::watch(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const double limit = limit_seconds_;
    if (static_cast<double>(hungry_ticks_++) * kTick.count() > limit) {
      std::fprintf(stderr, "nybble: a rank has stalled: no progress for %g s\n", limit);
      return end_job_();
    }
    std::this_thread::sleep_for(kTick);
  }
}

}  // namespace nybble::ranks
