#include <algorithm>
#include <memory>
#include <mutex>
#include <type_traits>
#include <utility>

#include "backends/cuda/device.cuh"
#include "backends/cuda/families.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/memory_pool.h"
#include "backends/cuda/plugin.h"
#include "core/error.h"
#include "core/numeric.h"

namespace nybble::cuda {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kKeptDeviceBytes = int64_t{256} << 20;
constexpr int64_t kKeptStagingBytes = int64_t{64} << 20;

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream); }

// Waiting for the whole device would spoil a recording in progress on another thread.
std::recursive_mutex recording_mutex;

class DriverMemory final : public MemorySource {
 public:
  enum class Place : uint8_t { device, pinned_host };

  DriverMemory(int index, Place place) : index_(index), place_(place) {}

  std::byte* allocate(int64_t bytes) override {
    const CurrentDevice current(index_);
    void* block = nullptr;
    const cudaError_t status =
        place_ == Place::device ? cudaMalloc(&block, bytes) : cudaMallocHost(&block, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status, "allocate memory");
    return static_cast<std::byte*>(block);
  }

  void release(std::byte* block) override {
    const std::lock_guard lock(recording_mutex);
    const CurrentDevice current(index_);
    cudaDeviceSynchronize();
    place_ == Place::device ? cudaFree(block) : cudaFreeHost(block);
  }

  void wait_until_idle() override {
    const std::lock_guard lock(recording_mutex);
    const CurrentDevice current(index_);
    check(cudaDeviceSynchronize(), "finish its work");
  }

 private:
  int index_;
  Place place_;
};

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int index) : index_(index) {
    const CurrentDevice current(index_);
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "make an event");
    event_.reset(event);
  }

  void mark(Stream stream) override {
    const CurrentDevice current(index_);
    check(cudaEventRecord(event_.get(), native(stream)), "mark a stream");
  }

  void wait() override {
    const CurrentDevice current(index_);
    check(cudaEventSynchronize(event_.get()), "finish its work");
  }

  void precede(Stream stream) override {
    const CurrentDevice current(index_);
    check(cudaStreamWaitEvent(native(stream), event_.get()), "order two streams");
  }

  double seconds_since(Event& start) override {
    start.wait();
    wait();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<CudaEvent&>(start).event_.get(),
                               event_.get()),
          "time its work");
    return milliseconds * 1e-3;
  }

 private:
  int index_;
  Owned<cudaEvent_t> event_{nullptr, cudaEventDestroy};
};

// Capture turns dependent launches into programmatic edges, so a replay overlaps as they would.
class CudaGraph final : public Recording {
 public:
  CudaGraph(int index, cudaStream_t stream, const std::function<void(Stream)>& enqueue)
      : index_(index) {
    const CurrentDevice current(index_);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiate(&instance, capture(stream, enqueue).get()), "prepare a recording");
    instance_.reset(instance);
  }

  void replay(Stream stream) override {
    const CurrentDevice current(index_);
    check(cudaGraphLaunch(instance_.get(), native(stream)), "replay a recording");
  }

 private:
  static Owned<cudaGraph_t> capture(cudaStream_t stream,
                                    const std::function<void(Stream)>& enqueue) {
    const std::lock_guard lock(recording_mutex);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "start a recording");
    cudaGraph_t graph = nullptr;
    try {
      enqueue(stream);
    } catch (...) {
      if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream, &graph), "end a recording");
    return {graph, cudaGraphDestroy};
  }

  int index_;
  Owned<cudaGraphExec_t> instance_{nullptr, cudaGraphExecDestroy};
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, Device device)
      : index_(index),
        device_(std::move(device)),
        device_memory_(make_pool(DriverMemory::Place::device, kKeptDeviceBytes)),
        staging_memory_(make_pool(DriverMemory::Place::pinned_host, kKeptStagingBytes)) {}

  const Device& device() const override { return device_; }

  int64_t free_bytes() const override {
    const CurrentDevice current(index_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "count the free memory");
    return static_cast<int64_t>(free) + device_memory_->kept_bytes();
  }

  Launch find_launch(std::string_view kernel) const override { return cuda::find_launch(kernel); }

  void run(Launch launch, const Plan& plan, const LaunchArgs& args) override {
    const CurrentDevice current(index_);
    const LaunchLimits limits(device_);
    launch(plan, args);
  }

  Memory allocate(int64_t bytes) override {
    Memory memory = device_memory_->allocate(padded(bytes));
    if (!memory) {
      fail("out of memory on the {}: needed {} MiB, found {} MiB free", device_.name,
           ceil_div(bytes, 1 << 20), free_bytes() >> 20);
    }
    return memory;
  }

  Memory allocate_staging(int64_t bytes) override {
    Memory memory = staging_memory_->allocate(padded(bytes));
    require(memory != nullptr, "out of memory: could not pin {} MiB for transfers to the GPU",
            ceil_div(bytes, 1 << 20));
    return memory;
  }

  std::shared_ptr<void> make_stream() override {
    const CurrentDevice current(index_);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
    return {stream, cudaStreamDestroy};
  }

  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(index_); }

  void copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const CurrentDevice current(index_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "copy memory");
  }

  void fill(void* to, uint8_t byte, int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const CurrentDevice current(index_);
    check(cudaMemsetAsync(to, byte, bytes, native(stream)), "fill memory");
  }

  void synchronize(Stream stream) override {
    const CurrentDevice current(index_);
    check(cudaStreamSynchronize(native(stream)), "finish its work");
  }

  std::unique_ptr<Recording> record(std::function<void(Stream)> enqueue) override {
    return std::make_unique<CudaGraph>(index_, native(make_stream().get()), enqueue);
  }

  double measure_read_bytes_per_second() override {
    const CurrentDevice current(index_);
    return measure_read_rate(*this);
  }

 private:
  static int64_t padded(int64_t bytes) { return round_up(std::max(bytes, int64_t{1}), kAlignment); }

  std::shared_ptr<MemoryPool> make_pool(DriverMemory::Place place, int64_t kept_bytes) const {
    return std::make_shared<MemoryPool>(std::make_unique<DriverMemory>(index_, place), kept_bytes);
  }

  int index_;
  Device device_;
  std::shared_ptr<MemoryPool> device_memory_;
  std::shared_ptr<MemoryPool> staging_memory_;
};

}  // namespace

extern "C" [[gnu::visibility("default")]] void nybble_cuda_open(int index, const Describe& describe,
                                                                std::shared_ptr<Backend>& backend) {
  backend = std::make_shared<CudaBackend>(index, describe(describe_usable_card(index)));
}
static_assert(std::is_same_v<decltype(nybble_cuda_open), PluginEntry>);

}  // namespace nybble::cuda
