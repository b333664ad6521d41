#include "core/log.h"

#include <cstdio>
#include <mutex>
#include <utility>

namespace nybble {
namespace {

std::mutex handler_mutex;
std::function<void(const std::string&)> current_handler;
thread_local int silences = 0;

}  // namespace

Silence::Silence() { ++silences; }
Silence::~Silence() { --silences; }

void set_warning_handler(std::function<void(const std::string&)> handler) {
  const std::scoped_lock lock(handler_mutex);
  std::swap(current_handler, handler);
}

void warn(const std::string& message) {
  if (silences > 0) return;
  std::unique_lock lock(handler_mutex);
  const auto handler = current_handler;
  lock.unlock();
  if (handler) {
    handler(message);
  } else {
    std::fprintf(stderr, "nybble: %s\n", message.c_str());
  }
}

}  // namespace nybble
