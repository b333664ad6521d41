#pragma once

// Asking a card about itself.

#include <cuda_runtime.h>

#include <utility>

#include "backends/cuda/plugin.h"

namespace nybble::cuda {

// Makes a GPU current on this thread for a while; the caller's own choice comes back after. If the
// GPU has failed, the calls that follow say so.
class CurrentDevice {
 public:
  explicit CurrentDevice(int index) : index_(index), previous_(index) {
    cudaGetDevice(&previous_);
    if (previous_ != index_) cudaSetDevice(index_);
  }
  ~CurrentDevice() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  int index_;
  int previous_;
};

// Says, for a while, whether this thread's launches may start before the ones before them end.
class DependentLaunches {
 public:
  explicit DependentLaunches(bool allowed) : previous_(std::exchange(allowed_, allowed)) {}
  ~DependentLaunches() { allowed_ = previous_; }
  DependentLaunches(const DependentLaunches&) = delete;
  DependentLaunches& operator=(const DependentLaunches&) = delete;

  static bool allowed() { return allowed_; }

 private:
  static inline thread_local bool allowed_ = true;
  bool previous_;
};

// Throws, with what is needed, unless this build can run on GPU `index`.
Card describe_usable_card(int index);

// The backend's device must be current.
double measure_read_rate(Backend& backend);

}  // namespace nybble::cuda
