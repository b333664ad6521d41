#pragma once

// Asking a card about itself.

#include <cuda_runtime.h>

#include "runtime/backend.h"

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

// Throws, with what is needed, unless this build can run on GPU `index`.
Device describe_usable_device(int index);

// The backend's device must be current.
double measure_read_rate(Backend& backend);

}  // namespace nybble::cuda
