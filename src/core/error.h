#pragma once

#include <fmt/base.h>

#include <string>

#include "nybble/error.h"

namespace nybble {

// fmt's implementation is compiled once, behind this call, to keep builds quick.
std::string vtext(fmt::string_view format, fmt::format_args args);

template <class... Args>
std::string text(fmt::format_string<const Args&...> format, const Args&... args) {
  return vtext(format.get(), fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) {
  throw Error(vtext(format.get(), fmt::make_format_args(args...)));
}

template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... args) {
  if (!condition) [[unlikely]] {
    throw Error(vtext(format.get(), fmt::make_format_args(args...)));
  }
}

}  // namespace nybble
