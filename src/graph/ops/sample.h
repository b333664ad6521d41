#pragma once

#include <cstdint>

namespace nybble {

// One row of SampleOp's settings.
struct SampleSettings {
  float temperature = 0;  // 0 takes the first of the largest logits.
  float top_k = 0;        // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float draw = 0;  // Uniform in [0, 1).
};

// f32 logits [R, V] and f32 settings [R, 5] -> i32 tokens [R].
//
// After the temperature, three filters apply in turn, each a threshold that keeps all tied tokens:
// probability at least min_p times the largest; the top_k largest; the largest that together hold
// top_p of what is left. The result is the first kept token, in index order, at which the running
// share of probability exceeds `draw`. A row with NaN or +infinity, or only -infinity, gives -1.
struct SampleOp {
  static constexpr const char* kName = "sample";
  enum Input : uint8_t { kLogits, kSettings };

  void visit(auto&& /*field*/) {}
};

}  // namespace nybble
