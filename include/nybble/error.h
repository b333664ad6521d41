#pragma once

#include <stdexcept>

#include "nybble/export.h"

namespace nybble {

// What every nybble call throws. The message is one line that names the tensor or field, what was
// expected and what was found.
class NYBBLE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace nybble
