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

// Holds this thread's launches, for a while, to what a device has. It may have less than the GPU,
// if that stands in for another card.
class LaunchLimits {
 public:
  explicit LaunchLimits(const Device& device) : previous_(std::exchange(current_, &device)) {}
  ~LaunchLimits() { current_ = previous_; }
  LaunchLimits(const LaunchLimits&) = delete;
  LaunchLimits& operator=(const LaunchLimits&) = delete;

  static const Device* current() { return current_; }

 private:
  static inline thread_local const Device* current_ = nullptr;
  const Device* previous_;
};

// Throws, with what is needed, unless this build can run on GPU `index`.
Card describe_usable_card(int index);

// The backend's device must be current.
double measure_read_rate(Backend& backend);

}  // namespace nybble::cuda
