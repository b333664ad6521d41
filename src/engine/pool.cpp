#include "engine/pool.h"

namespace nybble::engine {

int32_t Pool::take() {
  if (free_.empty() && std::ssize(units_) < size_) {
    free_.push_back(static_cast<int32_t>(units_.size()));
    units_.emplace_back();
  }
  if (free_.empty()) forget(idle_.front());
  const int32_t unit = free_.back();
  free_.pop_back();
  hold(unit);
  return unit;
}

void Pool::hold(int32_t unit) {
  Unit& state = units_[unit];
  if (state.holders++ > 0) return;
  ++held_;
  if (state.kept) idle_.erase(state.place);
}

void Pool::release(int32_t unit) {
  Unit& state = units_[unit];
  if (--state.holders > 0) return;
  --held_;
  if (state.kept) {
    state.place = idle_.insert(idle_.end(), unit);
  } else {
    free_.push_back(unit);
  }
}

void Pool::forget(int32_t unit) {
  Unit& state = units_[unit];
  state.kept = false;
  if (state.holders > 0) return;
  idle_.erase(state.place);
  free_.push_back(unit);
}

}  // namespace nybble::engine
