#pragma once

// The inner loops of RecurrentOp. A lane is a channel or a value, so nothing is summed across
// lanes.

#include <array>
#include <utility>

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

// The state's rows go kRows at a time, each with sums of its own, so that no sum waits for itself.
template <int64_t kRows>
HWY_INLINE void advance_strip(const AdvanceTask& task, int64_t width) {
  constexpr int64_t kVectors = kStripValues / kLanes;
  const auto load = [&](const float* row, int64_t v)
                        HWY_ATTR { return load_some(row + v * kLanes, width - v * kLanes); };
  const auto store = [&](Floats x, float* row, int64_t v) HWY_ATTR {
    if (v * kLanes < width) store_some(x, row + v * kLanes, width - v * kLanes);
  };
  Floats sums[kRows * kVectors];
  const auto take_sum = [&](int64_t v) HWY_ATTR {
    Floats total = splat(0);
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kRows; ++i) total += std::exchange(sums[i * kVectors + v], splat(0));
    return total;
  };
  NYBBLE_UNROLL
  for (Floats& sum : sums) sum = splat(0);

  for (int64_t first = 0; first < task.key_size && task.delta; first += kRows) {
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kRows * kVectors; ++i) {
      const int64_t j = first + i / kVectors;
      sums[i] = hn::MulAdd(load(task.from + j * width, i % kVectors), splat(task.key[j]), sums[i]);
    }
  }
  const Floats decay = splat(task.decay);
  Floats changes[kVectors];
  NYBBLE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const Floats value = load(task.value, v);
    changes[v] = splat(task.strength) * hn::NegMulAdd(decay, take_sum(v), value);
    sums[v] = splat(task.skip) * value;
  }
  for (int64_t first = 0; first < task.key_size; first += kRows) {
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kRows; ++i) {
      const int64_t j = first + i;
      const Floats key = splat(task.key[j]);
      const Floats query = splat(task.query[j]);
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        const Floats state = hn::MulAdd(changes[v], key, decay * load(task.from + j * width, v));
        store(state, task.to + j * width, v);
        sums[i * kVectors + v] = hn::MulAdd(state, query, sums[i * kVectors + v]);
      }
    }
  }
  NYBBLE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) store(take_sum(v), task.y, v);
}

inline void advance(const AdvanceTask& given) {
  const AdvanceTask task = given;        // Stores to the state cannot alias a copy.
  constexpr int64_t kRows = kLanes / 4;  // Eight sums in all.
  if (task.width == kStripValues && task.key_size % kRows == 0) {
    return advance_strip<kRows>(task, kStripValues);
  }
  advance_strip<1>(task, task.width);
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
