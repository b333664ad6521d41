#pragma once

// The main loop, a tile of staged rows times a panel, and its epilogue.

#include <type_traits>

#include "backends/cpu/simd/activation.h"
#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/products.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// Covers the latency of memory. Panels lie one after another, so it runs on into the next.
constexpr int64_t kPrefetchBytes = 8192;
constexpr int64_t kMaxHeaderBytes = kPanelRows * (sizeof(float) + sizeof(int8_t));

// One block of a panel.
template <Element kElement, Scaling kScaling, Precision kPrecision>
struct Block {
  static constexpr int64_t kBytes = block_bytes(kElement);
  static constexpr int64_t kGroups = groups_of(kScaling);
  static constexpr int64_t kStrips = kPanelRows / kStripLanes;
  static constexpr int64_t kSteps = kBlockColumns / word_columns(kPrecision) / kStepWords;

  const PanelShape& shape;
  const std::byte* header;
  const std::byte* codes;

  HWY_INLINE Floats scales(int64_t group, int64_t row) const {
    if (kScaling == Scaling::none) return splat(1);
    constexpr ScaleType kOfFp4 = kGroups == 2 ? ScaleType::e4m3 : ScaleType::e8m0;
    return load_scales(kElement == Element::e2m1 ? kOfFp4 : shape.encoding.scale, header,
                       group * kPanelRows + row);
  }

  HWY_INLINE Floats zero_points(int64_t row) const {
    return kScaling == Scaling::zero_points ? load_zero_points(shape, header, row) : splat(0);
  }

  HWY_INLINE void multiply(const Int8Block* x, int64_t rows, float* sums) const {
    const Bytes excess = hn::Set(kU8, code_bias(kElement) - dot_bias(kElement));
    NYBBLE_UNROLL
    for (int64_t first = 0; first < kPanelRows; first += kStripLanes) {
      prefetch<kBytes / kStrips>(codes, kPrefetchBytes + kBytes / kPanelRows * first);
      IntegerStrip<kElement, kScaling> strip;
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kStripVectors; ++v) {
        const int64_t row = first + v * kLanes;
        NYBBLE_UNROLL
        for (int64_t quad = 0; quad < kBlockColumns / 4; ++quad) {
          strip.quads[v][quad] = load_quad<kElement>(codes, quad, row) - excess;
        }
        NYBBLE_UNROLL
        for (int64_t group = 0; group < kGroups; ++group)
          strip.scales[v][group] = scales(group, row);
        strip.zero_points[v] = zero_points(row);
      }
      strip.accumulate(x, rows, sums + first);
    }
  }

  HWY_INLINE void multiply(const StepWords* x, int64_t rows, float* sums) const {
    constexpr int64_t kStepBytes = kBytes / kSteps;
    for (int64_t step = 0; step < kSteps; ++step) {
      const std::byte* step_codes = codes + step * kStepBytes;
      NYBBLE_UNROLL
      for (int64_t first = 0; first < kPanelRows; first += kStripLanes) {
        prefetch<kStepBytes / kStrips>(step_codes,
                                       kPrefetchBytes + kStepBytes / kPanelRows * first);
        FloatStrip<kPrecision, kScaling> strip;
        NYBBLE_UNROLL
        for (int64_t v = 0; v < kStripVectors; ++v) {
          const int64_t row = first + v * kLanes;
          const Floats zero = zero_points(row);
          NYBBLE_UNROLL
          for (int64_t word = 0; word < kStepWords; ++word) {
            if constexpr (kPrecision == Precision::bf16) {
              strip.weights[v][word] = load_pair<kElement>(step_codes, word, row);
            } else {
              strip.weights[v][word] = load_column<kElement>(step_codes, word, row, zero);
            }
          }
          strip.scales[v] = scales(step * kGroups / kSteps, row);
        }
        strip.accumulate(x + step * rows, rows, sums + first);
      }
    }
  }
};

// sums [rows][kPanelRows] += tile . panel
template <Element kElement, Scaling kScaling, Precision kPrecision>
HWY_INLINE void multiply_blocks(const PanelShape shape, const PanelTask& task, int64_t y_stride,
                                int64_t rows, float* HWY_RESTRICT sums) {
  using Input = std::conditional_t<kPrecision == Precision::int8, Int8Block, StepWords>;
  using ThisBlock = Block<kElement, kScaling, kPrecision>;
  constexpr bool kFp4 = kElement == Element::e2m1;  // Every block has a header.
  const auto* x = reinterpret_cast<const Input*>(task.tile);
  const std::byte* next = task.panel;
  int64_t fetched_rows = 0;
  for (int64_t left = shape.blocks; left > 0; left -= shape.span_blocks) {
    const std::byte* header = next;
    prefetch<kFp4 ? kCacheLineBytes : kMaxHeaderBytes>(header, kPrefetchBytes);
    next += shape.header_bytes;
    for (int64_t block = kFp4 ? 1 : std::min(left, shape.span_blocks); block > 0; --block) {
      // The epilogue's stores lie too far apart for the processor to foresee them.
      for (const int64_t end = std::min(fetched_rows + 2, rows); rows > 1 && fetched_rows < end;) {
        prefetch<kPanelRows * sizeof(float)>(task.y + fetched_rows++ * y_stride);
      }
      ThisBlock{shape, header, next}.multiply(x, rows, sums);
      next += ThisBlock::kBytes;
      x += rows * ThisBlock::kSteps;
    }
  }
}

// With the count known to be one, the loops over rows vanish and the sums stay in registers.
template <Element kElement, Scaling kScaling, Precision kPrecision>
HWY_NOINLINE void multiply_rows(const Projection& projection, const PanelTask& task, float* sums) {
  if (task.tile_rows == 1) {
    multiply_blocks<kElement, kScaling, kPrecision>(projection.panel, task, projection.outputs, 1,
                                                    sums);
  } else {
    multiply_blocks<kElement, kScaling, kPrecision>(projection.panel, task, projection.outputs,
                                                    task.tile_rows, sums);
  }
}

// Common encodings get the least scaling that they need, and the rest share a loop that does more.
template <Element kElement, Precision kPrecision>
auto choose_loop(const PanelShape& shape) {
  using enum Scaling;
  if constexpr (bits_per_code(kElement) > 8) {
    return multiply_rows<kElement, none, kPrecision>;
  } else if constexpr (kElement == Element::e4m3) {
    return multiply_rows<kElement, one_group, kPrecision>;
  } else if constexpr (kElement == Element::e2m1) {
    return shape.span_groups == 2 ? multiply_rows<kElement, two_groups, kPrecision>
                                  : multiply_rows<kElement, one_group, kPrecision>;
  } else {
    if constexpr (kPrecision == Precision::int8) {
      constexpr Scaling kCommon = kElement == Element::int8 ? none : one_group;
      if (!shape.encoding.zero_points && (kCommon != none || shape.span_groups == 0)) {
        return multiply_rows<kElement, kCommon, kPrecision>;
      }
    }
    return multiply_rows<kElement, zero_points, kPrecision>;
  }
}

template <Element kElement>
auto choose_loop(const Projection& projection) {
  if constexpr (has_integer_dot(kElement)) {
    if (projection.inputs == Precision::int8) {
      return choose_loop<kElement, Precision::int8>(projection.panel);
    }
  } else if constexpr (kBf16Dots && has_bf16_dot(kElement)) {
    if (projection.inputs == Precision::bf16) {
      return choose_loop<kElement, Precision::bf16>(projection.panel);
    }
  }
  return choose_loop<kElement, Precision::f32>(projection.panel);
}

// Turns a vector of sums into a linear layer's outputs.
struct Affine {
  Floats scales;
  Floats biases;

  HWY_INLINE Floats operator()(const float* sums) const {
    return hn::MulAdd(hn::Load(kF32, sums), scales, biases);
  }
};

inline void finish(const Projection& projection, const PanelTask& task, const float* sums) {
  const auto* row_scales =
      reinterpret_cast<const float*>(task.panel + projection.panel.row_scales_offset);
  const Floats factor = splat(decoder_factor(projection.panel.encoding));
  const int64_t up_row = projection.gated ? kGateRows : 0;
  for (int64_t i = 0; i < task.outputs; i += kLanes) {
    const int64_t left = task.outputs - i;
    const Affine up{hn::LoadU(kF32, row_scales + up_row + i) * factor,
                    task.bias == nullptr ? splat(0) : load_some(task.bias + i, left)};
    const Affine gate{hn::LoadU(kF32, row_scales + i) * factor,
                      task.gate_bias == nullptr ? splat(0) : load_some(task.gate_bias + i, left)};
    for (int64_t row = 0; row < task.tile_rows; ++row) {
      const float* sum = sums + row * kPanelRows + i;
      const Floats y = projection.gated
                           ? activate_gated(projection.activation, gate(sum), up(sum + up_row))
                           : activate(projection.activation, up(sum));
      store_some(y, task.y + row * projection.outputs + i, left);
    }
  }
}

inline void multiply(const Projection& projection, const PanelTask& task) {
  alignas(kCacheLineBytes) float sums[kTileRows * kPanelRows];
  std::fill_n(sums, task.tile_rows * kPanelRows, 0.0F);
  with_element(projection.panel.encoding.element, [&]<Element kElement>() {
    choose_loop<kElement>(projection)(projection, task, sums);
  });
  finish(projection, task, sums);
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
