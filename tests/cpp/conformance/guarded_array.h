#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

#include "runtime/backend.h"

namespace nybble::test {

constexpr uint8_t kNanByte = 0xFF;  // In every float type.
constexpr uint8_t kMarkerByte = 0xA5;

// An array in a device's memory, between two zones that nothing may write to.
class GuardedArray {
 public:
  // The address is a multiple of `alignment`, and no more if that is below 256.
  GuardedArray(Backend& backend, Stream stream, DType dtype, Shape shape, int64_t alignment,
               uint8_t guard_byte)
      : backend_(&backend),
        stream_(stream),
        array_{.dtype = dtype, .shape = std::move(shape)},
        zone_bytes_(kZoneBytes + alignment),
        guard_byte_(guard_byte),
        memory_(backend.allocate(array_.bytes() + 2 * zone_bytes_)) {
    backend.fill(memory_.get(), guard_byte, array_.bytes() + 2 * zone_bytes_, stream);
  }

  std::byte* data() const { return array_.bytes() == 0 ? nullptr : memory_.get() + zone_bytes_; }
  DType dtype() const { return array_.dtype; }

  void fill(uint8_t byte) const {
    if (data() != nullptr) backend_->fill(data(), byte, array_.bytes(), stream_);
  }

  void write(const Tensor& host) const { move(data(), host.data, array_.bytes()); }

  Tensor read() const {
    Tensor host = Tensor::empty(array_.dtype, array_.shape);
    move(host.data, data(), array_.bytes());
    return host;
  }

  bool guards_intact() const {
    const Tensor zones = Tensor::empty(DType::u8, {2, zone_bytes_});
    move(zones.data, memory_.get(), zone_bytes_);
    move(zones.as<std::byte>() + zone_bytes_, memory_.get() + zone_bytes_ + array_.bytes(),
         zone_bytes_);
    return holds_only(zones, guard_byte_);
  }

  static bool holds_only(const Tensor& host, uint8_t byte) {
    return std::ranges::count(std::span(host.as<uint8_t>(), host.bytes()), byte) == host.bytes();
  }

 private:
  static constexpr int64_t kZoneBytes = 16384;

  void move(void* to, const void* from, int64_t bytes) const {
    if (bytes > 0) backend_->copy(to, from, bytes, stream_);
    backend_->synchronize(stream_);
  }

  Backend* backend_;
  Stream stream_;
  Tensor array_;  // Without data.
  int64_t zone_bytes_;
  uint8_t guard_byte_;
  Memory memory_;
};

}  // namespace nybble::test
