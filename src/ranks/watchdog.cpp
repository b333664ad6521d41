#include "ranks/watchdog.h"

#include <unistd.h>

#include <chrono>
#include <cstdio>

namespace nybble::ranks {
namespace {

constexpr std::chrono::duration<double> kTick{0.05};

}  // namespace

Watchdog::Watchdog(double seconds)
    : limit_seconds_(seconds), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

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
      _exit(1);
    }
    std::this_thread::sleep_for(kTick);
  }
}

}  // namespace nybble::ranks
