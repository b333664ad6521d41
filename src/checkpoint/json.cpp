#include "checkpoint/json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/mapped_file.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr int64_t kMaxValues = 10'000'000;
constexpr size_t kMaxQuotedBytes = 100;

const nlohmann::json& value_of(const void* node) {
  static const nlohmann::json null;
  return node == nullptr ? null : *static_cast<const nlohmann::json*>(node);
}

// Fit for one line of an error.
std::string printable(std::string_view words) {
  size_t size = std::min(words.size(), kMaxQuotedBytes);
  while (size > 0 && size < words.size() && (words[size] & 0xC0) == 0x80) --size;  // Inside UTF-8.
  std::string line(words.substr(0, size));
  std::ranges::replace_if(line, [](unsigned char letter) { return letter < ' '; }, '?');
  return size < words.size() ? line + "..." : line;
}

// Enforces the limits before anything is allocated for the values, and respells Python's Infinity.
std::string screened(std::string_view source, const std::string& origin) {
  require(std::ssize(source) <= Json::kMaxBytes, "{}: expected at most {} bytes of JSON, found {}",
          origin, Json::kMaxBytes, source.size());
  constexpr std::string_view kInfinity = "Infinity";
  std::string result;
  size_t copied = 0;
  int64_t depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < source.size(); ++i) {
    const char letter = source[i];
    if (in_string && letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if (letter == '[' || letter == '{') ++depth;
    if (letter == '[' || letter == ':' || letter == ',') ++values;
    require(depth <= Json::kMaxDepth, "{}: JSON is nested more than {} deep", origin,
            Json::kMaxDepth);
    require(values <= kMaxValues, "{}: JSON holds more than {} values", origin, kMaxValues);
    if (letter == 'I' && source.substr(i).starts_with(kInfinity)) {
      result.append(source.substr(copied, i - copied)).append("1.7e308");
      copied = i + kInfinity.size();
    }
  }
  return result.append(source.substr(copied));
}

}  // namespace

struct Json::Document {
  std::string origin;
  nlohmann::json root;
};

Json Json::read(const std::string& path) { return parse(MappedFile(path).contents(), path); }

Json Json::parse(std::string_view text, std::string origin) {
  const auto document = std::make_shared<Document>();
  document->origin = std::move(origin);
  const std::string source = screened(text, document->origin);
  try {
    document->root = nlohmann::json::parse(source);
  } catch (const nlohmann::json::parse_error& error) {
    const auto line = 1 + std::ranges::count(source.substr(0, error.byte - 1), '\n');
    fail("{}: invalid JSON in line {}, near byte {}", document->origin, line, error.byte);
  } catch (const nlohmann::json::out_of_range&) {
    fail("{}: invalid JSON: a number is out of range", document->origin);
  }
  Json json;
  json.document_ = document;
  json.node_ = &document->root;
  return json;
}

bool Json::is_null() const { return value_of(node_).is_null(); }
bool Json::is_number() const { return value_of(node_).is_number(); }
bool Json::is_string() const { return value_of(node_).is_string(); }
bool Json::is_array() const { return value_of(node_).is_array(); }
bool Json::is_object() const { return value_of(node_).is_object(); }
bool Json::is_empty() const { return value_of(node_).empty(); }

Json Json::child(const void* node, std::string path) const {
  Json json;
  json.document_ = document_;
  json.node_ = node;
  json.path_ = std::move(path);
  return json;
}

Json Json::operator[](std::string_view key) const {
  if (!is_null() && !is_object()) refuse("an object");
  const nlohmann::json& object = value_of(node_);
  const auto field = object.find(key);
  return child(field == object.end() ? nullptr : &*field,
               (path_.empty() ? "" : path_ + ".") + printable(key));
}

std::vector<Json> Json::items() const {
  if (!is_null() && !is_array()) refuse("a list");
  std::vector<Json> items;
  for (const nlohmann::json& item : value_of(node_)) {
    items.push_back(child(&item, text("{}[{}]", path_, items.size())));
  }
  return items;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  if (!is_null() && !is_object()) refuse("an object");
  std::vector<std::pair<std::string, Json>> members;
  for (const auto& member : value_of(node_).items()) {
    members.emplace_back(member.key(), (*this)[member.key()]);
  }
  return members;
}

template <>
bool Json::as<bool>() const {
  if (!value_of(node_).is_boolean()) refuse("true or false");
  return value_of(node_).get<bool>();
}

template <>
double Json::as<double>() const {
  if (!value_of(node_).is_number()) refuse("a number");
  return value_of(node_).get<double>();
}

template <>
int64_t Json::as<int64_t>() const {
  const nlohmann::json& value = value_of(node_);
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (std::trunc(number) != number || std::abs(number) >= 0x1p62) refuse("an integer");
  return value.get<int64_t>();
}

template <>
std::string Json::as<std::string>() const {
  if (!is_string()) refuse("a string");
  return value_of(node_).get<std::string>();
}

void Json::refuse(std::string_view expected) const {
  fail("{}: expected {}, found {}", where(), expected,
       node_ == nullptr ? "nothing" : printable(value_of(node_).dump()));
}

std::string Json::dump_with(const std::string& key, const Json& value) const {
  nlohmann::json object = value_of(node_);
  object[key] = value_of(value.node_);
  std::string result = object.dump(2) + "\n";
  constexpr std::string_view kRespelled = "1.7e+308";
  for (size_t at = 0; (at = result.find(kRespelled, at)) != std::string::npos;) {
    result.replace(at, kRespelled.size(), "Infinity");
  }
  return result;
}

std::string Json::quote(const std::string& words) {
  try {
    return nlohmann::json(words).dump();
  } catch (const nlohmann::json::type_error& error) {
    fail("expected UTF-8 text: {}", error.what());
  }
}
std::string Json::quote(const std::vector<std::string>& list) {
  return nlohmann::json(list).dump();
}

std::string Json::where() const {
  if (document_ == nullptr) return path_;
  return path_.empty() ? document_->origin : document_->origin + ": " + path_;
}

}  // namespace nybble
