#pragma once

// Brings input rows into the order in which the main loop reads them: words as
// [step][row][kStepWords], or Int8Blocks as [block][row].

#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/products.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

HWY_INLINE void quantize_block(const float* x, const PanelShape& shape, Int8Block& block) {
  constexpr int64_t kVectors = kBlockColumns / kLanes;
  // Magnitudes compare as integers, where NaN is the largest and so reaches the scale.
  Ints largest = hn::Zero(kI32);
  NYBBLE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    largest = hn::Max(largest, hn::BitCast(kI32, hn::Abs(hn::LoadU(kF32, x + v * kLanes))));
  }
  const float amax = hn::GetLane(hn::BitCast(kF32, hn::MaxOfLanes(kI32, largest)));
  const Floats inverse = splat(amax > 0x1p-120F ? 127 / amax : 0);

  Ints halves[2] = {hn::Zero(kI32), hn::Zero(kI32)};
  NYBBLE_UNROLL
  for (int64_t v = 0; v < kVectors; ++v) {
    const Ints codes = hn::NearestInt(hn::LoadU(kF32, x + v * kLanes) * inverse);
    hn::StoreU(hn::DemoteTo(kNarrow<int8_t>, codes), kNarrow<int8_t>, &block.codes[v * kLanes]);
    halves[2 * v / kVectors] += codes;
  }
  const int64_t first = hn::ReduceSum(kI32, halves[0]);
  const int64_t second = hn::ReduceSum(kI32, halves[1]);
  const int32_t bias = dot_bias(shape.encoding.element);
  block.corrections[0] = -bias * (shape.span_groups == 2 ? first : first + second);
  block.corrections[1] = -bias * second;
  block.scale = amax / 127;
  block.code_sum = static_cast<float>(first + second);
}

template <Precision kPrecision>
HWY_INLINE void stage_words(const float* x, const StageTask& task, int64_t block) {
  constexpr int64_t kSteps = kBlockColumns / word_columns(kPrecision) / kStepWords;
  auto* steps =
      reinterpret_cast<StepWords*>(task.tile) + block * kSteps * task.tile_rows + task.row;
  NYBBLE_UNROLL
  for (int64_t step = 0; step < kSteps; ++step) {
    float* words = steps[step * task.tile_rows].data();
    if constexpr (kPrecision == Precision::f32) {
      std::memcpy(words, x + step * kStepWords, sizeof(StepWords));
    } else if constexpr (kBf16Dots) {
      store_words<kPrecision>(hn::LoadU(kF32, x + step * kLanes), words, 0);
    }
  }
}

inline void stage(const Projection& projection, const StageTask& task) {
  for (int64_t block = task.first_block; block < task.end_block; ++block) {
    const float* x = task.x + block * kBlockColumns;
    prefetch<sizeof(float) * kBlockColumns>(task.next_x, (x - task.x) * sizeof(float));
    float padded[kBlockColumns];
    const int64_t count = std::min(projection.panel.columns - block * kBlockColumns, kBlockColumns);
    if (count < kBlockColumns || task.factor != 1) {
      for (int64_t i = 0; i < kBlockColumns; ++i) padded[i] = i < count ? task.factor * x[i] : 0;
      x = padded;
    }
    if (projection.inputs == Precision::int8) {
      auto* blocks = reinterpret_cast<Int8Block*>(task.tile);
      quantize_block(x, projection.panel, blocks[block * task.tile_rows + task.row]);
    } else if (projection.inputs == Precision::bf16) {
      stage_words<Precision::bf16>(x, task, block);
    } else {
      stage_words<Precision::f32>(x, task, block);
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
