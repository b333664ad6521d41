#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <fstream>
#include <new>
#include <utility>

#include "backends/cpu/cpu.h"
#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/registry.h"
#include "backends/cpu/resources.h"
#include "backends/cpu/team.h"
#include "core/error.h"

namespace nybble::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxThreads = 1024;
constexpr int64_t kHugePageBytes = 2 << 20;
constexpr std::align_val_t kAlignment{256};

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

const InstructionSet& best_set(const Device& device) {
  return kInstructionSets.at(std::countr_zero(device.instruction_sets));
}

Device describe_device(int threads) {
  Device device{.kind = DeviceKind::cpu,
                .name = processor_name(),
                .instruction_sets = supported_instruction_sets(),
                .processors = threads,
                .memory_bytes = memory_limits().total_bytes,
                .bytes_per_second = 2e10 * std::min(threads, 4)};
  device.flops_per_second = best_set(device).flops_per_core * threads;
  return device;
}

// Takes no memory until it is touched, and then in huge pages, which streaming needs to outrun the
// misses of the address cache.
Memory map_huge_pages(int64_t bytes) {
  size_t mapped_bytes = bytes + kHugePageBytes;
  void* mapping = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapping != MAP_FAILED, "out of memory: could not allocate {} bytes", bytes);
  const auto unmap = [mapping, mapped_bytes](std::byte*) { munmap(mapping, mapped_bytes); };
  void* start = std::align(kHugePageBytes, bytes, mapping, mapped_bytes);
  madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(start), unmap};
}

class TimedEvent final : public Event {
 public:
  void mark(Stream /*stream*/) override { time_ = Clock::now(); }
  void wait() override {}
  void precede(Stream /*stream*/) override {}
  double seconds_since(Event& start) override {
    return seconds_between(static_cast<TimedEvent&>(start).time_, time_);
  }

 private:
  Clock::time_point time_;
};

// One team serves all the launches, so threads fork and join once a step.
class Calls final : public Recording {
 public:
  Calls(int threads, std::function<void(Stream)> calls)
      : threads_(threads), calls_(std::move(calls)) {}

  void replay(Stream stream) override {
    with_team(threads_, [&] { calls_(stream); });
  }

 private:
  int threads_;
  std::function<void(Stream)> calls_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : device_(describe_device(threads)) {}

  const Device& device() const override { return device_; }
  int64_t free_bytes() const override { return memory_limits().free_bytes; }
  Launch find_launch(std::string_view kernel) const override { return cpu::find_launch(kernel); }

  Memory allocate(int64_t bytes) override {
    if (bytes >= kHugePageBytes) return map_huge_pages(bytes);
    return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
            [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
  }
  Memory allocate_staging(int64_t bytes) override { return allocate(bytes); }

  std::shared_ptr<void> make_stream() override { return nullptr; }
  std::unique_ptr<Event> make_event() override { return std::make_unique<TimedEvent>(); }

  void copy(void* to, const void* from, int64_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void fill(void* to, uint8_t byte, int64_t bytes, Stream /*stream*/) override {
    if (bytes > 0) std::memset(to, byte, bytes);
  }
  void synchronize(Stream /*stream*/) override {}

  std::unique_ptr<Recording> record(std::function<void(Stream)> enqueue) override {
    return std::make_unique<Calls>(device_.processors, std::move(enqueue));
  }

  double measure_read_bytes_per_second() override {
    constexpr int64_t kTaskBytes = 4 << 20;
    const int threads = device_.processors;
    const int64_t tasks = std::clamp<int64_t>(free_bytes() / 2 / kTaskBytes, 16, 256);
    const Memory memory = allocate(tasks * kTaskBytes);
    const auto part = [&](int64_t task) { return memory.get() + task * kTaskBytes; };
    double fastest = 0;
    with_team(threads, [&] {
      // Untouched pages would all read from one page of zeros.
      parallel_for(threads, tasks, [&](int64_t task) { std::memset(part(task), 1, kTaskBytes); });
      // Processors differ in how many streams a core needs to reach its limit.
      for (const int64_t streams : {1, 2, 4, 1, 2, 4, 1, 2, 4}) {
        const auto start = Clock::now();
        parallel_for(threads, tasks, [&](int64_t task) {
          best_set(device_).routines->checksum(part(task), kTaskBytes, streams);
        });
        fastest = std::max(fastest, tasks * kTaskBytes / seconds_between(start, Clock::now()));
      }
    });
    return fastest;
  }

 private:
  Device device_;
};

}  // namespace

std::shared_ptr<Backend> open(int threads) {
  require(threads >= 0 && threads <= kMaxThreads, "threads: expected 0 to {}, found {}",
          kMaxThreads, threads);
  return std::make_shared<CpuBackend>(threads == 0 ? usable_cores() : threads);
}

}  // namespace nybble::cpu
