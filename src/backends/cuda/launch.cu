#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "backends/cuda/device.cuh"
#include "backends/cuda/launch.cuh"
#include "core/error.h"

namespace nybble::cuda {
namespace {

// Readies `kernel` for the current device, once. Returns whether its code knows how to wait for
// the kernel before it, which depends on what it was compiled for and not on the card.
bool prepare(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, bool> prepared;

  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  const std::lock_guard lock(mutex);
  if (const auto found = prepared.find({device, kernel}); found != prepared.end()) {
    return found->second;
  }
  int block_bytes = 0;
  cudaFuncAttributes attributes{};
  check(cudaDeviceGetAttribute(&block_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "read the GPU's limits");
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             block_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        "raise a kernel's shared memory");
  // Kernels can share a multiprocessor only if they agree on how it splits its memory.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "set a kernel's shared memory");
  return prepared[{device, kernel}] = attributes.ptxVersion >= 90;
}

}  // namespace

void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears what can be cleared, so that the next call starts afresh.
  fail("CUDA failed to {}: {}", what, cudaGetErrorString(status));
}

void launch_untyped(const void* kernel, const LaunchShape& shape, Stream stream, void** arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed =
      prepare(kernel) && DependentLaunches::allowed() ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes.data();
  config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace nybble::cuda
