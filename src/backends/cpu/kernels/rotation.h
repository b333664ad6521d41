#pragma once

// Rotary embedding, for the rope op and attention's prologue.

#include <cmath>
#include <cstdint>

#include "formats/weight.h"
#include "graph/ops/rope.h"

namespace nybble::cpu {

// A row's turns are worked out once, as cosines and then sines, and serve all its heads.
struct Rotation {
  RopeOp op;
  int64_t frequencies = 0;

  Rotation() = default;
  Rotation(RopeOp op, const Weight* weight)
      : op(op), frequencies(weight == nullptr ? 0 : weight->rows * weight->columns) {}

  int64_t turn_floats() const { return 2 * frequencies; }

  void find_turns(int32_t position, const float* frequency, float* turns) const {
    for (int64_t i = 0; i < frequencies; ++i) {
      const float angle = static_cast<float>(position) * frequency[i];
      turns[i] = op.gain * std::cos(angle);
      turns[frequencies + i] = op.gain * std::sin(angle);
    }
  }

  void rotate(const float* turns, float* head) const {
    if (op.pairs) {
      rotate<2>(turns, head, head + 1);
    } else {
      rotate<1>(turns, head, head + frequencies);
    }
  }

 private:
  template <int64_t kStride>
  void rotate(const float* turns, float* first, float* second) const {
    const int64_t count = frequencies;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const float x = first[i * kStride];
      const float y = second[i * kStride];
      const float cosine = turns[i];
      const float sine = turns[count + i];
      first[i * kStride] = x * cosine - y * sine;
      second[i * kStride] = y * cosine + x * sine;
    }
  }
};

}  // namespace nybble::cpu
