#include <array>
#include <map>
#include <mutex>
#include <utility>

#include "backends/cuda/device.cuh"
#include "backends/cuda/launch.cuh"
#include "core/error.h"

namespace nybble::cuda {
namespace {

struct Prepared {
  // Whether its code knows how to wait for the kernel before it, which depends on what it was
  // compiled for and not on the card.
  bool dependent;
  int64_t static_bytes;
};

// Readies `kernel` for the current device, once.
Prepared prepare(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, Prepared> prepared;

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
  return prepared[{device, kernel}] = {attributes.ptxVersion >= 90,
                                       static_cast<int64_t>(attributes.sharedSizeBytes)};
}

}  // namespace

void check(cudaError_t status, std::string_view what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears what can be cleared, so that the next call starts afresh.
  fail("CUDA failed to {}: {}", what, cudaGetErrorString(status));
}

void launch_untyped(const void* kernel, const LaunchShape& shape, Stream stream, void** arguments) {
  auto [dependent, static_bytes] = prepare(kernel);
  if (const Device* device = LaunchLimits::current()) {
    dependent = dependent && device->architecture >= 90;
    require(static_bytes + shape.shared_bytes <= device->shared_bytes_per_block,
            "a kernel needs {} bytes of shared memory, and the {} has {}",
            static_bytes + shape.shared_bytes, device->name, device->shared_bytes_per_block);
    require(shape.cluster_blocks == 1 || device->architecture >= 90,
            "a kernel needs clusters, and the {} has none", device->name);
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = dependent ? 1 : 0;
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
