#include "ranks/library.h"

#include <dlfcn.h>

#include "core/error.h"

namespace nybble::ranks {

Library::Library(const std::string& path, const char* title)
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)), title_(title) {
  if (handle_ != nullptr) return;
  fail("cannot load {}, which comes with nybble[distributed]: {}", title_, dlerror());
}

void* Library::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  require(address != nullptr, "this {} is too old: it has no {}", title_, name);
  return address;
}

}  // namespace nybble::ranks
