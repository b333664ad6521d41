#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/backend.h"

namespace nybble::cuda {

// The driver's allocator. `release` never throws.
class MemorySource {
 public:
  virtual ~MemorySource() = default;
  virtual std::byte* allocate(int64_t bytes) = 0;  // Null if there is no room.
  virtual void release(std::byte* block) = 0;      // Waits for the work that may use the block.
  virtual void wait_until_idle() = 0;              // For all work, on every stream.
};

// Keeps dropped blocks for reuse, since the driver's calls are slow and wait for the device. Work
// on any stream may still use a dropped block, so it is handed out again only after the device has
// been idle; one such wait serves many blocks. Header-only, for both the plug-in and the tests.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  static constexpr size_t kBlocksPerWait = 64;

  MemoryPool(std::unique_ptr<MemorySource> source, int64_t kept_bytes_limit)
      : source_(std::move(source)), kept_bytes_limit_(kept_bytes_limit) {}
  ~MemoryPool() { release_kept(); }

  // Null if there is no room.
  Memory allocate(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    const bool worth_a_wait =
        dropped_.size() >= kBlocksPerWait || kept_bytes_ >= kept_bytes_limit_ / 4;
    if (worth_a_wait && fit(idle_, bytes) == idle_.end() &&
        fit(dropped_, bytes) != dropped_.end()) {
      source_->wait_until_idle();
      idle_.merge(dropped_);
    }
    if (const auto found = fit(idle_, bytes); found != idle_.end()) {
      const auto [size, block] = *found;
      idle_.erase(found);
      kept_bytes_ -= size;
      return lend(block, size);
    }
    std::byte* block = source_->allocate(bytes);
    if (block == nullptr) {
      release_kept();
      block = source_->allocate(bytes);
    }
    return block == nullptr ? nullptr : lend(block, bytes);
  }

  int64_t kept_bytes() const {
    const std::lock_guard lock(mutex_);
    return kept_bytes_;
  }

 private:
  using Blocks = std::multimap<int64_t, std::byte*>;  // By size.

  // The smallest block that holds `bytes`, unless it would waste more than a quarter as much.
  static Blocks::iterator fit(Blocks& blocks, int64_t bytes) {
    const auto found = blocks.lower_bound(bytes);
    return found != blocks.end() && found->first - bytes <= bytes / 4 ? found : blocks.end();
  }

  Memory lend(std::byte* block, int64_t bytes) {
    return {block, [pool = shared_from_this(), bytes](std::byte* b) { pool->drop(b, bytes); }};
  }

  void drop(std::byte* block, int64_t bytes) {
    const std::lock_guard lock(mutex_);
    dropped_.emplace(bytes, block);
    kept_bytes_ += bytes;
    if (kept_bytes_ > kept_bytes_limit_) release_kept();
  }

  void release_kept() {
    idle_.merge(dropped_);
    for (const auto& [bytes, block] : idle_) source_->release(block);
    idle_.clear();
    kept_bytes_ = 0;
  }

  std::unique_ptr<MemorySource> source_;
  int64_t kept_bytes_limit_;
  mutable std::mutex mutex_;
  Blocks dropped_;  // Perhaps still in use by queued work.
  Blocks idle_;
  int64_t kept_bytes_ = 0;
};

}  // namespace nybble::cuda
