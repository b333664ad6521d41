#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "runtime/device.h"
#include "runtime/kernel.h"

namespace nybble {

// Frees itself; safe to drop while work that uses it is still queued.
using Memory = std::shared_ptr<std::byte>;

// Launches captured once, with their addresses: a CUDA graph, or on the CPU the calls themselves.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual void replay(Stream stream) = 0;
};

// A point in a stream.
class Event {
 public:
  virtual ~Event() = default;
  virtual void mark(Stream stream) = 0;
  virtual void wait() = 0;                  // Blocks the host. Throws if the device has failed.
  virtual void precede(Stream stream) = 0;  // Later work on `stream` waits for the mark.
  virtual double seconds_since(Event& start) = 0;  // Waits first.
};

// One device, opened. Work on a stream runs in order; the CPU does it before the call returns.
// Callable from any thread.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const Device& device() const = 0;
  virtual int64_t free_bytes() const = 0;  // On the CPU, within the container's limit.
  virtual Launch find_launch(std::string_view kernel) const = 0;
  // Calls `launch` with this device current, whichever the calling thread had.
  virtual void run(Launch launch, const Plan& plan, const LaunchArgs& args) { launch(plan, args); }

  // Uninitialised, aligned to 256 bytes.
  virtual Memory allocate(int64_t bytes) = 0;
  // Host memory that `copy` moves without blocking.
  virtual Memory allocate_staging(int64_t bytes) = 0;

  virtual std::shared_ptr<void> make_stream() = 0;  // The pointer is the Stream.
  virtual std::unique_ptr<Event> make_event() = 0;

  // Between any two of host and device memory.
  virtual void copy(void* to, const void* from, int64_t bytes, Stream stream) = 0;
  virtual void fill(void* to, uint8_t byte, int64_t bytes, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;  // Throws if the device has failed.

  // `enqueue` puts launches and copies on the stream that it is given, and must stay valid.
  virtual std::unique_ptr<Recording> record(std::function<void(Stream)> enqueue) = 0;

  // Measures the rate at which the device streams through memory too large for its caches.
  virtual double measure_read_bytes_per_second() = 0;
};

}  // namespace nybble
