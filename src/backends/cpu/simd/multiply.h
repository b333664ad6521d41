#pragma once

// The main loop, a tile of staged rows times a panel, and its epilogue.

#include "backends/cpu/simd/activation.h"
#include "backends/cpu/simd/decoders.h"
#include "backends/cpu/simd/products.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// Covers the latency of memory. Panels lie one after another, so it runs on into the next.
constexpr int64_t kPrefetchBytes = 8192;
constexpr int64_t kMaxHeaderBytes = kPanelRows * (sizeof(float) + sizeof(int8_t));

using FloatBlock = std::array<float, kBlockColumns>;

// One block of a panel.
template <Element kElement, int64_t kGroups>
struct Block {
  static constexpr int64_t kBytes = block_bytes(kElement);
  static constexpr int64_t kStrips = kPanelRows / kStripLanes;

  const PanelShape& shape;
  const std::byte* header;
  const std::byte* codes;

  HWY_INLINE Floats scales(int64_t group, int64_t row) const {
    return load_scales(kGroups == 2 ? ScaleType::e4m3 : shape.encoding.scale, header,
                       group * kPanelRows + row);
  }

  HWY_INLINE Floats zero_points(int64_t row) const {
    return is_integer(kElement) ? load_zero_points(shape, header, row) : splat(0);
  }

  HWY_INLINE void multiply(const Int8Block* x, int64_t rows, float* sums) const {
    NYBBLE_UNROLL
    for (int64_t first = 0; first < kPanelRows; first += kStripLanes) {
      prefetch<kBytes / kStrips>(codes, kPrefetchBytes + kBytes / kPanelRows * first);
      IntegerStrip<kElement, kGroups> strip;
      NYBBLE_UNROLL
      for (int64_t v = 0; v < kStripVectors; ++v) {
        const int64_t row = first + v * kLanes;
        NYBBLE_UNROLL
        for (int64_t quad = 0; quad < kBlockColumns / 4; ++quad) {
          strip.quads[v][quad] = load_quad<kElement>(codes, quad, row);
        }
        NYBBLE_UNROLL
        for (int64_t group = 0; group < kGroups; ++group)
          strip.scales[v][group] = scales(group, row);
        strip.zero_points[v] = zero_points(row);
      }
      strip.accumulate(x, rows, sums + first);
    }
  }

  HWY_INLINE void multiply(const FloatBlock* x, int64_t rows, float* sums) const {
    constexpr int64_t kSteps = kBlockColumns / kStepColumns;
    constexpr int64_t kStepBytes = kBytes / kSteps;
    for (int64_t step = 0; step < kSteps; ++step) {
      const std::byte* step_codes = codes + step * kStepBytes;
      const float* inputs = reinterpret_cast<const float*>(x) + step * rows * kStepColumns;
      prefetch<kStepBytes>(step_codes, kPrefetchBytes);
      NYBBLE_UNROLL
      for (int64_t first = 0; first < kPanelRows; first += kStripLanes) {
        FloatStrip<kStepColumns> strip;
        NYBBLE_UNROLL
        for (int64_t v = 0; v < kStripVectors; ++v) {
          const int64_t row = first + v * kLanes;
          const Floats zero = zero_points(row);
          NYBBLE_UNROLL
          for (int64_t column = 0; column < kStepColumns; ++column) {
            strip.weights[v][column] = load_column<kElement>(step_codes, column, row, zero);
          }
          strip.scales[v] = scales(step * kGroups / kSteps, row);
        }
        strip.accumulate(inputs, kStepColumns, rows, sums + first, kPanelRows);
      }
    }
  }
};

// sums [rows][kPanelRows] += tile . panel. `Input` is one block of one staged row.
template <Element kElement, int64_t kGroups, class Input>
HWY_INLINE void multiply_blocks(const PanelShape shape, const PanelTask& task, int64_t rows,
                                float* HWY_RESTRICT sums) {
  const auto* x = reinterpret_cast<const Input*>(task.tile);
  const std::byte* next = task.panel;
  for (int64_t left = shape.blocks; left > 0; left -= shape.span_blocks) {
    const std::byte* header = next;
    prefetch<kGroups == 2 ? kCacheLineBytes : kMaxHeaderBytes>(header, kPrefetchBytes);
    next += shape.header_bytes;
    for (int64_t block = kGroups == 2 ? 1 : std::min(left, shape.span_blocks); block > 0; --block) {
      Block<kElement, kGroups>{shape, header, next}.multiply(x, rows, sums);
      next += block_bytes(kElement);
      x += rows;
    }
  }
}

// With the count known to be one, the loops over rows vanish and the sums stay in registers.
template <Element kElement, int64_t kGroups, class Input>
HWY_NOINLINE void multiply_rows(const PanelShape& shape, const PanelTask& task, float* sums) {
  if (task.tile_rows == 1) {
    multiply_blocks<kElement, kGroups, Input>(shape, task, 1, sums);
  } else {
    multiply_blocks<kElement, kGroups, Input>(shape, task, task.tile_rows, sums);
  }
}

template <Element kElement, int64_t kGroups = 1>
void multiply_panel(const Projection& projection, const PanelTask& task, float* sums) {
  if constexpr (kElement == Element::e2m1 && kGroups == 1) {
    if (projection.panel.span_groups == 2) {
      return multiply_panel<kElement, 2>(projection, task, sums);
    }
  }
  if constexpr (has_integer_dot(kElement)) {
    if (projection.int8_inputs) {
      return multiply_rows<kElement, kGroups, Int8Block>(projection.panel, task, sums);
    }
  }
  multiply_rows<kElement, kGroups, FloatBlock>(projection.panel, task, sums);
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
  with_element(projection.panel.encoding.element,
               [&]<Element kElement>() { multiply_panel<kElement>(projection, task, sums); });
  finish(projection, task, sums);
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
