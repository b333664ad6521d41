#pragma once

// Every kernel is launched as a programmatic dependent of the one before it, so it may start while
// that one still runs. In return each kernel
//
//   - calls let_next_kernel_start() at once,
//   - touches nothing but weights before wait_for_previous_kernel(), and
//   - makes that call in every thread block, so that finishing implies that all earlier work has.
//
// Decode's attention and recurrence also read their state and the batch's description early. Both
// are settled by then, since the copy that brings each step's description waits for all before it.

#include <cuda_runtime.h>

#include <string_view>
#include <type_traits>

#include "runtime/kernel.h"

namespace nybble::cuda {

// Throws "CUDA failed to <what>: <reason>".
void check(cudaError_t status, std::string_view what);

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;    // Dynamic.
  int cluster_blocks = 1;  // Along x; above 1 from sm_90 only.
};

void launch_untyped(const void* kernel, const LaunchShape& shape, Stream stream, void** arguments);

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, Stream stream,
            std::type_identity_t<Parameters>... arguments) {
  void* addresses[] = {&arguments...};
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, stream, addresses);
}

}  // namespace nybble::cuda
