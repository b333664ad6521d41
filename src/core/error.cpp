#define FMT_HEADER_ONLY
#include "core/error.h"

#include <fmt/format.h>

namespace nybble {

std::string vtext(fmt::string_view format, fmt::format_args args) {
  return fmt::vformat(format, args);
}

}  // namespace nybble
