#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble {

// A value in a JSON document. It knows its file and field, so every error names them. Copies share
// the document. A field that is missing counts as null, and so does any field of null.
class Json {
 public:
  static constexpr int64_t kMaxBytes = 100'000'000;
  static constexpr int kMaxDepth = 64;

  Json() = default;
  // Both take a byte-order mark and Python's `Infinity`. `origin` stands for the file in errors.
  static Json read(const std::string& path);
  static Json parse(std::string_view text, std::string origin);

  bool is_null() const;
  bool is_missing() const { return node_ == nullptr; }
  bool is_number() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;
  bool is_empty() const;  // Null, [] or {}.

  Json operator[](std::string_view key) const;
  bool has(std::string_view key) const { return !(*this)[key].is_null(); }
  std::vector<Json> items() const;                            // Of an array; none for null.
  std::vector<std::pair<std::string, Json>> members() const;  // Of an object, sorted by key.

  // T is bool, int64_t, double or std::string.
  template <class T>
  T as() const;
  template <class T>
  T get(std::string_view key) const {
    return (*this)[key].as<T>();
  }
  template <class T>
  T get(std::string_view key, T fallback) const {
    const Json field = (*this)[key];
    return field.is_null() ? std::move(fallback) : field.as<T>();
  }
  // An array's items; a single value gives one and null gives none.
  template <class T>
  std::vector<T> as_list() const {
    if (!is_array() && !is_null()) return {as<T>()};
    std::vector<T> list;
    for (const Json& item : items()) list.push_back(item.as<T>());
    return list;
  }

  // Throws "config.json: rope_scaling.factor: expected <expected>, found <this value>".
  [[noreturn]] void refuse(std::string_view expected) const;
  std::string where() const;

  // This object as indented text, with one field set.
  std::string dump_with(const std::string& key, const Json& value) const;
  static std::string quote(const std::string& words);
  static std::string quote(const std::vector<std::string>& list);

 private:
  struct Document;
  Json child(const void* node, std::string path) const;

  std::shared_ptr<const Document> document_;
  const void* node_ = nullptr;  // The parser's type, which is too slow to compile for a header.
  std::string path_;
};

template <>
bool Json::as<bool>() const;
template <>
int64_t Json::as<int64_t>() const;
template <>
double Json::as<double>() const;
template <>
std::string Json::as<std::string>() const;

}  // namespace nybble
