#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

namespace nybble {

// An op's settings as plain data. Each op has a struct that lists its fields in `visit`.
using Attribute = std::variant<int64_t, double, std::vector<int64_t>>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

template <class T>
using StoredAs = std::conditional_t<std::is_floating_point_v<T>, double,
                                    std::conditional_t<std::is_class_v<T>, T, int64_t>>;

template <class Op>
Attributes to_attributes(Op op) {
  Attributes attributes;
  op.visit([&]<class T>(const char* name, const T& field) {
    attributes[name] = static_cast<StoredAs<T>>(field);
  });
  return attributes;
}

// A field that is absent keeps its default.
template <class Op>
Op from_attributes(const Attributes& attributes) {
  Op op{};
  op.visit([&]<class T>(const char* name, T& field) {
    if (const auto found = attributes.find(name); found != attributes.end()) {
      field = static_cast<T>(std::get<StoredAs<T>>(found->second));
    }
  });
  return op;
}

}  // namespace nybble
