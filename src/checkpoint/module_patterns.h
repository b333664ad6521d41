#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"

namespace nybble {

// A config's list of modules: names, globs whose `*` crosses dots, and regular expressions after
// "re:", which are anchored at the start only.
class ModulePatterns {
 public:
  ModulePatterns() = default;
  explicit ModulePatterns(const Json& list);

  bool names(std::string_view module) const { return names_.contains(module); }
  bool matches(std::string_view module) const;
  bool matches_or_parent(std::string_view module) const;

 private:
  struct Regex;

  std::set<std::string, std::less<>> names_;
  std::vector<std::string> globs_;
  std::vector<std::shared_ptr<const Regex>> regexes_;
};

// Empty for a module at the top.
std::string_view parent_of(std::string_view module);

}  // namespace nybble
