#pragma once

#include <string_view>

#include "runtime/kernel.h"

namespace nybble::cpu {

Launch find_launch(std::string_view kernel);

}  // namespace nybble::cpu
