#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace nybble::engine {

// Counts the holders of numbered units: pages or slots. A unit that nobody holds is free, unless it
// is kept: then its contents stay until nothing else is left to take.
class Pool {
 public:
  explicit Pool(int64_t size) : size_(size) {}

  int64_t size() const { return size_; }
  int64_t available() const { return size_ - held_; }

  // An available unit, now held once: a free one, or else the kept one that has idled longest.
  int32_t take();
  void hold(int32_t unit);  // It is held or kept.
  void release(int32_t unit);

  void keep(int32_t unit) { units_[unit].kept = true; }  // It is held.
  void forget(int32_t unit);                             // It is held or kept.

 private:
  struct Unit {
    int32_t holders = 0;
    bool kept = false;
    std::list<int32_t>::iterator place;  // In `idle_`, while it is kept and not held.
  };

  int64_t size_;
  int64_t held_ = 0;
  std::vector<Unit> units_;    // Those that were ever taken.
  std::vector<int32_t> free_;  // A stack, so that a light load touches little memory.
  std::list<int32_t> idle_;
};

}  // namespace nybble::engine
