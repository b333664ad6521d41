#pragma once

#include <string>

#include "nybble/log.h"

namespace nybble {

void warn(const std::string& message);

// While one lives, its thread's warnings are dropped: for work that repeats what has warned before.
class Silence {
 public:
  Silence();
  ~Silence();
  Silence(const Silence&) = delete;
  Silence& operator=(const Silence&) = delete;
};

}  // namespace nybble
