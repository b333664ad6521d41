#pragma once

#include <string>

namespace nybble::ranks {

// A shared library that nybble is not linked with. It stays loaded.
class Library {
 public:
  // `title` names it in errors.
  Library(const std::string& path, const char* title);

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_;
  const char* title_;
};

}  // namespace nybble::ranks
