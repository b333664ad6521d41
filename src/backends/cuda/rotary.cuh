#pragma once

// The rotary embedding of one pair of elements, for its own kernel and for attention.

#include "backends/cuda/ptx.cuh"
#include "graph/ops/rope.h"

namespace nybble::cuda {

// Pairs from `frequencies` on do not turn; they cover the rest of the head.
NYBBLE_DEVICE int2 columns_of_pair(const RopeOp& rope, int frequencies, int pair) {
  return rope.pairs || pair >= frequencies ? int2{2 * pair, 2 * pair + 1}
                                           : int2{pair, pair + frequencies};
}

struct Turn {
  float cos = 1;
  float sin = 0;

  NYBBLE_DEVICE static Turn at(int position, float frequency, float gain) {
    // The hardware's sine is accurate only near zero. 2 pi is split in two, so that taking whole
    // turns off the angle loses nothing even a million tokens in.
    const float angle = __fmul_rn(static_cast<float>(position), frequency);
    const float turns = rintf(angle * 0.15915494F);
    const float rest = fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
    return {__cosf(rest) * gain, __sinf(rest) * gain};
  }

  NYBBLE_DEVICE float2 operator()(float2 x) const {
    return {x.x * cos - x.y * sin, x.x * sin + x.y * cos};
  }
};

}  // namespace nybble::cuda
