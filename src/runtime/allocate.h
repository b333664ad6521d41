#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/backend.h"

namespace nybble {

// Null for 0 bytes. What does not fit the device's free memory is refused, with both sizes: on the
// CPU the allocation itself would succeed, and the process be killed later. `what` is a plural.
Memory allocate_or_refuse(Backend& backend, int64_t bytes, std::string_view what);

}  // namespace nybble
