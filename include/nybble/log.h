#pragma once

#include <functional>
#include <string>

#include "nybble/export.h"

namespace nybble {

// Receives what nybble wants its user to know but is no error, one line at a time, from any thread.
// By default, and after passing an empty function, the lines go to standard error.
NYBBLE_API void set_warning_handler(std::function<void(const std::string&)> handler);

}  // namespace nybble
