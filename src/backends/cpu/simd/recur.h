#pragma once

// The inner loops of RecurrentOp. A lane is a channel or a value, so nothing is summed across
// lanes.

#include <array>

#include "backends/cpu/routines.h"
#include "backends/cpu/simd/activation.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

inline void convolve(const ConvolveTask& task) {
  for (int64_t i = 0; i < task.channels; i += kLanes) {
    const int64_t left = task.channels - i;
    const float* filters = task.filters + i * kConvolutionTaps;
    std::array<float, kConvolutionTaps * kLanes> padded;
    if (left < kLanes) {
      padded.fill(0);
      std::copy_n(filters, left * kConvolutionTaps, padded.begin());
      filters = padded.data();
    }
    Floats taps[kConvolutionTaps];
    hn::LoadInterleaved4(kF32, filters, taps[0], taps[1], taps[2], taps[3]);
    Floats sum = task.bias == nullptr ? splat(0) : load_some(task.bias + i, left);
    NYBBLE_UNROLL
    for (int tap = 0; tap < kConvolutionTaps; ++tap) {
      if (task.rows[tap] == nullptr) continue;
      sum = hn::MulAdd(taps[tap], load_some(task.rows[tap] + i, left), sum);
    }
    store_some(times_sigmoid(sum, sum), task.y + i, left);
  }
}

HWY_INLINE void advance_strip(const AdvanceTask& task, int64_t width) {
  constexpr int64_t kVectors = kStripValues / kLanes;
  const auto load = [&](const float* row, int64_t i)
                        HWY_ATTR { return load_some(row + i * kLanes, width - i * kLanes); };
  const auto store = [&](Floats x, float* row, int64_t i) HWY_ATTR {
    if (i * kLanes < width) store_some(x, row + i * kLanes, width - i * kLanes);
  };
  const Floats decay = splat(task.decay);
  Floats changes[kVectors];
  Floats sums[kVectors];
  std::fill_n(sums, kVectors, splat(0));
  for (int64_t j = 0; j < task.key_size && task.delta; ++j) {
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kVectors; ++i) {
      sums[i] = hn::MulAdd(load(task.from + j * width, i), splat(task.key[j]), sums[i]);
    }
  }
  NYBBLE_UNROLL
  for (int64_t i = 0; i < kVectors; ++i) {
    const Floats value = load(task.value, i);
    changes[i] = splat(task.strength) * hn::NegMulAdd(decay, sums[i], value);
    sums[i] = splat(task.skip) * value;
  }
  for (int64_t j = 0; j < task.key_size; ++j) {
    const Floats key = splat(task.key[j]);
    const Floats query = splat(task.query[j]);
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kVectors; ++i) {
      const Floats state = hn::MulAdd(changes[i], key, decay * load(task.from + j * width, i));
      store(state, task.to + j * width, i);
      sums[i] = hn::MulAdd(state, query, sums[i]);
    }
  }
  NYBBLE_UNROLL
  for (int64_t i = 0; i < kVectors; ++i) store(sums[i], task.y, i);
}

inline void advance(const AdvanceTask& given) {
  const AdvanceTask task = given;  // Stores to the state cannot alias a copy.
  if (task.width == kStripValues) return advance_strip(task, kStripValues);
  advance_strip(task, task.width);
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
