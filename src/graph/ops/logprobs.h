#pragma once

#include <cstdint>

namespace nybble {

// The log-softmax of each row at one token, and at its likeliest tokens.
//
//   logits   f32 [R, V]
//   tokens   i32 [R]
//   counts   i32 [R]: how many of the likeliest, up to kMostTokens; -1 skips the row
//   outputs  f32 [R, kColumns]: the token's log-probability, then those of the likeliest
//            i32 [R, kColumns]: 1 + the number of larger logits, then the likeliest tokens
//
// Of equal logits the first comes first. What is not asked for is 0 in the first output and -1 in
// the second. So is a row whose token is outside the vocabulary, or that SampleOp would refuse.
struct LogprobsOp {
  static constexpr const char* kName = "logprobs";
  static constexpr int kMostTokens = 20;
  static constexpr int kColumns = 1 + kMostTokens;
  enum Input : uint8_t { kLogits, kTokens, kCounts };

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
