// libstdc++ recurses through a pattern's states, so their number bounds the stack.
#define _GLIBCXX_REGEX_STATE_LIMIT 4096

#include "checkpoint/module_patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "core/error.h"

namespace nybble {
namespace {

constexpr size_t kMaxPatternBytes = 2048;
constexpr size_t kMaxPatterns = 4096;  // Plain names are looked up, and so do not count.

// libstdc++ can match without backtracking, which a pattern could make exponential.
#ifdef __GLIBCXX__
constexpr auto kSyntax = std::regex::nosubs | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::nosubs;
#endif

}  // namespace

struct ModulePatterns::Regex : std::regex {
  using std::regex::regex;
};

ModulePatterns::ModulePatterns(const Json& list) {
  for (const Json& item : list.is_string() ? std::vector{list} : list.items()) {
    const auto pattern = item.as<std::string>();
    if (pattern.size() > kMaxPatternBytes) item.refuse(text("at most {} bytes", kMaxPatternBytes));
    if (pattern.starts_with("re:")) {
      try {
        regexes_.push_back(std::make_shared<Regex>(pattern.substr(3), kSyntax));
      } catch (const std::regex_error&) {
        item.refuse("a short regular expression without flags, look-behind or back-references");
      }
    } else if (pattern.find_first_of("*?[") != std::string::npos) {
      globs_.push_back(pattern);
    } else {
      names_.insert(pattern);
    }
    require(globs_.size() + regexes_.size() <= kMaxPatterns, "{}: expected at most {} patterns",
            list.where(), kMaxPatterns);
  }
}

bool ModulePatterns::matches(std::string_view module) const {
  const std::string name(module);
  const auto glob_matches = [&](const std::string& glob) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  };
  const auto regex_matches = [&](const std::shared_ptr<const Regex>& regex) {
    return std::regex_search(name, *regex, std::regex_constants::match_continuous);
  };
  return names(module) || std::ranges::any_of(globs_, glob_matches) ||
         std::ranges::any_of(regexes_, regex_matches);
}

bool ModulePatterns::matches_or_parent(std::string_view module) const {
  for (; !module.empty(); module = parent_of(module)) {
    if (matches(module)) return true;
  }
  return false;
}

std::string_view parent_of(std::string_view module) {
  const size_t dot = module.rfind('.');
  return module.substr(0, dot == std::string_view::npos ? 0 : dot);
}

}  // namespace nybble
