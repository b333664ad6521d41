#pragma once

#include <vector>

#include "runtime/backend.h"

namespace nybble {

// Replays once to warm up, and gives the seconds of each of `replays` more.
inline std::vector<double> time_replays(Recording& recording, Backend& backend, int replays) {
  const std::shared_ptr<void> stream = backend.make_stream();
  // All replays are queued before any is waited for, so the host's delays stay out of the times.
  std::vector<std::unique_ptr<Event>> ends;
  for (int i = 0; i <= replays; ++i) {
    ends.push_back(backend.make_event());
    recording.replay(stream.get());
    ends.back()->mark(stream.get());
  }
  std::vector<double> seconds(replays);
  for (int i = 0; i < replays; ++i) seconds[i] = ends[i + 1]->seconds_since(*ends[i]);
  return seconds;
}

}  // namespace nybble
