#pragma once

#include <array>
#include <cstdint>

#include "runtime/backend.h"

namespace nybble::engine {

// Two steps may be queued at once, and take turns with their buffers.
constexpr int kTurns = 2;

// An array on the device, with a copy on the host for each turn.
template <class T>
class Mirror {
 public:
  Mirror(Backend& backend, int64_t count)
      : backend_(&backend), device_(backend.allocate(bytes(count))) {
    for (Memory& host : hosts_) host = backend.allocate_staging(bytes(count));
  }

  static constexpr int64_t bytes(int64_t count) { return count * int64_t{sizeof(T)}; }

  T* device() const { return reinterpret_cast<T*>(device_.get()); }
  T* host(int turn) const { return reinterpret_cast<T*>(hosts_.at(turn).get()); }

  void send(int turn, int64_t count, Stream stream) const {
    if (count > 0) backend_->copy(device(), host(turn), bytes(count), stream);
  }
  void fetch(int turn, int64_t count, Stream stream) const {
    if (count > 0) backend_->copy(host(turn), device(), bytes(count), stream);
  }

 private:
  Backend* backend_;
  Memory device_;
  std::array<Memory, kTurns> hosts_;
};

}  // namespace nybble::engine
