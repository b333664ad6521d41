#pragma once

#include <string>

#include "nybble/log.h"

namespace nybble {

void warn(const std::string& message);

}  // namespace nybble
