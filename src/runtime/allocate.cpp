#include "runtime/allocate.h"

#include <string>

#include "core/error.h"

namespace nybble {
namespace {

std::string readable(int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  return size < 1e9 ? text("{:.1f} MB", size / 1e6) : text("{:.2f} GB", size / 1e9);
}

}  // namespace

Memory allocate_or_refuse(Backend& backend, int64_t bytes, std::string_view what) {
  if (bytes == 0) return nullptr;
  if (const int64_t free = backend.free_bytes(); bytes > free) {
    fail("{} need {}, but only {} of memory is free on {}", what, readable(bytes), readable(free),
         backend.device().name);
  }
  return backend.allocate(bytes);
}

}  // namespace nybble
