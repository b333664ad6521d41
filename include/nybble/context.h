#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "nybble/export.h"
#include "nybble/tensor.h"

namespace nybble {

class Backend;

struct DeviceInfo {
  DeviceKind kind = DeviceKind::cpu;
  std::string name;
  int architecture = 0;  // CUDA: the compute capability, 90 for sm_90.
  int processors = 0;    // Threads, or streaming multiprocessors.
  int64_t memory_bytes = 0;
  double bytes_per_second = 0;  // Nominal rates, not measured ones.
  double flops_per_second = 0;
};

// An opened device. Each device is opened once, so contexts are cheap to make and to copy.
class NYBBLE_API Context {
 public:
  // `device` is auto, cpu, cuda or cuda:N. `auto` takes the GPU if the machine has one, and throws
  // if that GPU cannot be used. With 0 threads, the CPU uses as many as the process may.
  // With a `target`, as in KernelOptions, the GPU stands in for that card.
  explicit Context(std::string_view device = "auto", int threads = 0, std::string_view target = {});
  // The device that holds `x`.
  static Context of(const Tensor& x, int threads = 0, std::string_view target = {});

  DeviceInfo info() const;
  int64_t free_bytes() const;
  // The rate at which the device streams through memory too large for its caches.
  double measure_read_bytes_per_second() const;

  // Uninitialised memory on this device.
  Tensor empty(DType dtype, Shape shape) const;
  // A copy on this device of a host tensor, complete on return.
  Tensor upload(const Tensor& x) const;

  // For the library's own use.
  const std::shared_ptr<Backend>& backend() const { return backend_; }

 private:
  std::shared_ptr<Backend> backend_;
  int index_ = 0;
};

// Whether this machine has an NVIDIA GPU that the process may see, usable or not.
NYBBLE_API bool has_gpu();

// `x` itself if it is in host memory; otherwise a copy, taken after the work queued on `stream`.
NYBBLE_API Tensor to_host(const Tensor& x, void* stream = nullptr);

}  // namespace nybble
