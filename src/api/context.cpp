#include "nybble/context.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>

#include "api/devices.h"
#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr int kMaxThreads = 1024;
constexpr std::string_view kGpuPrefix = "cuda:";

// `number` is the CPU's thread count, or the GPU's index.
std::shared_ptr<Backend> open_once(DeviceKind kind, int number, std::string_view target = {}) {
  static std::mutex mutex;
  // Never destroyed: by the time that statics are, the GPU's driver may be gone.
  static auto& opened =
      *new std::map<std::tuple<DeviceKind, int, std::string>, std::shared_ptr<Backend>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Backend>& backend = opened[{kind, number, std::string(target)}];
  if (!backend) backend = kind == DeviceKind::cpu ? cpu::open(number) : cuda::open(number, target);
  return backend;
}

bool means_cpu(std::string_view device) {
  return device == "cpu" || (device == "auto" && !has_gpu());
}

int gpu_index(std::string_view device) {
  if (device == "auto" || device == "cuda") return 0;
  int index = -1;
  const char* end = device.data() + device.size();
  const bool valid = device.starts_with(kGpuPrefix) &&
                     std::from_chars(device.data() + kGpuPrefix.size(), end, index).ptr == end;
  require(valid && index >= 0, "device: expected auto, cpu, cuda or cuda:N, found '{}'", device);
  return index;
}

}  // namespace

Context::Context(std::string_view device, int threads, std::string_view target) {
  require(threads >= 0 && threads <= kMaxThreads, "threads: expected 1 to {}, found {}",
          kMaxThreads, threads);
  if (means_cpu(device)) {
    require(target.empty(), "target: running the plan of '{}' needs a GPU; `explain` needs none",
            target);
    backend_ = open_once(DeviceKind::cpu, threads);
    return;
  }
  index_ = gpu_index(device);
  try {
    backend_ = open_once(DeviceKind::cuda, index_, target);
  } catch (const Error& error) {
    fail("{}; to run on the CPU, ask for device 'cpu' (--device cpu)", error.what());
  }
}

Context Context::of(const Tensor& x, int threads, std::string_view target) {
  if (x.device == DeviceKind::cpu) return Context("cpu", threads, target);
  return Context(text("{}{}", kGpuPrefix, x.device_index), 0, target);
}

DeviceInfo Context::info() const { return info_of(backend_->device()); }

int64_t Context::free_bytes() const { return backend_->free_bytes(); }

double Context::measure_read_bytes_per_second() const {
  return backend_->measure_read_bytes_per_second();
}

Tensor Context::empty(DType dtype, Shape shape) const {
  Tensor x{.dtype = dtype,
           .shape = std::move(shape),
           .device = backend_->device().kind,
           .device_index = index_};
  // Other libraries refuse a null pointer, even for an array without elements.
  x.owner = backend_->allocate(std::max<int64_t>(x.bytes(), 1));
  x.data = x.owner.get();
  return x;
}

Tensor Context::upload(const Tensor& x) const {
  const Tensor source = to_host(x).contiguous();
  Tensor result = empty(x.dtype, x.shape);
  backend_->copy(result.data, source.data, result.bytes(), nullptr);
  backend_->synchronize(nullptr);
  return result;
}

bool has_gpu() { return cuda::gpu_present(); }

Tensor to_host(const Tensor& x, void* stream) {
  if (x.device == DeviceKind::cpu) return x;
  Tensor result = Tensor::empty(x.dtype, x.shape);
  const Context context = Context::of(x);
  context.backend()->copy(result.data, x.contiguous().data, result.bytes(), stream);
  context.backend()->synchronize(stream);
  return result;
}

std::span<const KernelEntry> kernels_for(DeviceKind kind) {
  return kind == DeviceKind::cpu ? cpu::kernels() : cuda::kernels();
}

Device describe_device(std::string_view name, int threads, std::string_view target) {
  const bool is_present = name == "auto" || name == "cpu" || name.starts_with("cuda");
  return is_present ? Context(name, threads, target).backend()->device()
                    : cuda::describe_target(name);
}

Context context_of_rank(std::string_view device, int threads, std::string_view target, int rank,
                        int ranks) {
  if (!means_cpu(device)) {
    return Context(text("{}{}", kGpuPrefix, int64_t{gpu_index(device)} + rank), threads, target);
  }
  if (threads == 0) threads = std::max(1, Context(device).info().processors / ranks);
  return Context(device, threads, target);
}

DeviceInfo info_of(const Device& device) {
  return {.kind = device.kind,
          .name = device.name,
          .architecture = device.architecture,
          .processors = device.processors,
          .memory_bytes = device.memory_bytes,
          .bytes_per_second = device.bytes_per_second,
          .flops_per_second = device.flops_per_second};
}

}  // namespace nybble
