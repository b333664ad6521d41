#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>

#include "formats/weight.h"

namespace nybble {

// Remembers what was worked out about each matrix, since every panel that is read asks again.
template <class Value>
class MatrixCache {
 public:
  const Value& get(const MatrixRef& matrix, const auto& compute) {
    const Key key{matrix.name, matrix.matrices, matrix.rows, matrix.columns, matrix.transposed};
    std::unique_lock lock(mutex_);
    if (const auto entry = values_.find(key); entry != values_.end()) return entry->second;
    lock.unlock();
    Value value = compute();
    lock.lock();
    return values_.emplace(key, std::move(value)).first->second;
  }

  bool knows(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    const auto entry = values_.lower_bound({name, 0, 0, 0, false});
    return entry != values_.end() && std::get<0>(entry->first) == name;
  }

 private:
  using Key = std::tuple<std::string, int64_t, int64_t, int64_t, bool>;

  std::mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace nybble
