#pragma once

#include <cstdint>

namespace nybble {

// i32 ids [T] and i32 sampled [R] -> [T]: an id below zero stands for sampled[-id - 1]. A step can
// thus be launched before the host has read the tokens of the step before it.
struct FeedTokensOp {
  static constexpr const char* kName = "feed_tokens";
  enum Input : uint8_t { kIds, kSampled };

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
