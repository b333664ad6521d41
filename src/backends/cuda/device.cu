#include "backends/cuda/device.cuh"

#include <algorithm>
#include <array>
#include <string>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/ptx.cuh"
#include "backends/cuda/targets.h"
#include "core/error.h"

#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "Hopper's plans use wgmma: in NYBBLE_CUDA_ARCHITECTURES, write 90a-real for 90"
#endif

namespace nybble::cuda {
namespace {

constexpr int kStreamThreads = 512;

NYBBLE_DEVICE uint32_t scramble(uint32_t x) {
  x *= 0x9E3779B1;
  return (x ^ x >> 15) * 0x85EBCA77;
}

// Memory moves zeros faster than real data.
__global__ void fill_with_noise(uint32_t* words, int64_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) words[i] = scramble(i);
}

__global__ void read_through(uint4* vectors, int64_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  uint32_t digest = 0;
#pragma unroll 4
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) {
    const uint4 vector = __ldcs(vectors + i);
    digest ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (digest == 1) vectors->x = 0;  // Keeps the loads alive.
}

int require_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  require(version != 0,
          "cannot use a GPU: no NVIDIA driver was found; it needs release 580 or later");
  require(version / 1000 >= CUDART_VERSION / 1000,
          "cannot use a GPU: this build needs a driver for CUDA {} (release 580) or later, found "
          "one for {}.{}",
          CUDART_VERSION / 1000, version / 1000, version % 1000 / 10);
  return version;
}

// The architecture that the code which this card runs was written for.
int require_code_for(const Device& device) {
  require(device.architecture >= kTargets.front().architecture,
          "cannot use the {}: it is sm_{}, and nybble needs sm_80 (an A100 or RTX 30) or later",
          device.name, device.architecture);
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, read_through);
  if (status != cudaErrorNoKernelImageForDevice && status != cudaErrorInvalidDeviceFunction) {
    check(status, "start on the GPU");
    return attributes.ptxVersion;
  }
  cudaGetLastError();
  std::string built;
  for (const int architecture : {__CUDA_ARCH_LIST__}) {
    built += text("{}sm_{}", built.empty() ? "" : ", ", architecture / 10);
  }
  fail(
      "cannot use the {}: it is sm_{}, and this build has code for {} only; build it again on this "
      "machine",
      device.name, device.architecture, built);
}

}  // namespace

Card describe_usable_card(int index) {
  const int driver_version = require_driver();
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU");
  require(index >= 0 && index < count, "cannot use GPU {}: expected an index below {}", index,
          count);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe the GPU");
  Device device{.kind = DeviceKind::cuda,
                .name = properties.name,
                .architecture = properties.major * 10 + properties.minor,
                .processors = properties.multiProcessorCount,
                .shared_bytes_per_block = static_cast<int64_t>(properties.sharedMemPerBlockOptin),
                .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem)};
  const Target& nearest = nearest_target(device.name, device.architecture);
  device.bytes_per_second = nearest.bytes_per_second;
  device.flops_per_second = nearest.flops_per_second * device.processors / nearest.processors;

  const CurrentDevice current(index);
  // Code for an older card runs, but only that card's plans suit it.
  const int written_for = require_code_for(device);
  if (feature_level(written_for) < feature_level(device.architecture)) {
    device.architecture = written_for;
  }
  return {device, driver_version};
}

double measure_read_rate(Backend& backend) {
  const int64_t vectors = std::min(int64_t{1} << 31, backend.free_bytes() / 2) / sizeof(uint4);
  const Memory memory = backend.allocate(vectors * sizeof(uint4));
  const std::shared_ptr<void> stream = backend.make_stream();
  const LaunchShape shape{.grid = 4 * backend.device().processors, .threads = kStreamThreads};
  launch(fill_with_noise, shape, stream.get(), reinterpret_cast<uint32_t*>(memory.get()),
         4 * vectors);

  const auto start = backend.make_event();
  const auto end = backend.make_event();
  std::array<double, 9> seconds{};
  for (double& pass : seconds) {
    // The first of the two launches hides the host's time to queue the second.
    launch(read_through, shape, stream.get(), reinterpret_cast<uint4*>(memory.get()), vectors);
    start->mark(stream.get());
    launch(read_through, shape, stream.get(), reinterpret_cast<uint4*>(memory.get()), vectors);
    end->mark(stream.get());
    pass = end->seconds_since(*start);
  }
  std::ranges::sort(seconds);
  return static_cast<double>(vectors * sizeof(uint4)) / seconds[seconds.size() / 2];
}

}  // namespace nybble::cuda
