#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "nybble/error.h"
#include "nybble/log.h"

namespace nybble::test {

// Whether the call throws an Error of one line that holds all of the words.
inline ::testing::AssertionResult is_refused(const std::function<void()>& call,
                                             std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string_view word : words) {
      if (message.find(word) == std::string::npos) {
        return ::testing::AssertionFailure() << "no '" << word << "' in: " << message;
      }
    }
    return ::testing::AssertionResult(message.find('\n') == std::string::npos) << message;
  }
  return ::testing::AssertionFailure() << "it was not refused";
}

#define EXPECT_REFUSED(call, ...) \
  EXPECT_TRUE(::nybble::test::is_refused([&] { (void)(call); }, {__VA_ARGS__}))

// Collects the warnings of its lifetime.
class Warnings {
 public:
  Warnings() {
    set_warning_handler([this](const std::string& line) { lines_ += line + '\n'; });
  }
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;
  ~Warnings() { set_warning_handler({}); }

  bool contain(std::string_view words) const { return lines_.find(words) != std::string::npos; }

 private:
  std::string lines_;
};

}  // namespace nybble::test
