#pragma once

// A matrix product's operands, and the epilogue that every main loop ends in.

#include <cstddef>
#include <cstdint>

#include "backends/cuda/matmul/plan.h"
#include "backends/cuda/ptx.cuh"
#include "core/activation.h"

namespace nybble::cuda {

struct ProductArgs {
  Product product;
  const std::byte* panels = nullptr;
  const float* bias = nullptr;  // [matrices, features]
  const float* gate_bias = nullptr;
  const std::byte* x = nullptr;     // Rows of product.x_row_bytes.
  const float* x_scales = nullptr;  // One per row of x, if that is quantized.
  void* out = nullptr;
  DType out_dtype = DType::bf16;
  int out_columns = 0;  // The features, or more: the padding is written, as zeros.

  NYBBLE_DEVICE const std::byte* panel(int matrix, int index) const {
    const auto place = static_cast<uint32_t>(matrix * product.weights.panels + index);
    return panels + uint64_t{place} * static_cast<uint32_t>(product.weights.panel_bytes);
  }

  // The output column of a panel's row g, or of row g + 8 if `upper`.
  NYBBLE_DEVICE int feature(int panel_index, int g, int upper) const {
    return product.gated ? panel_index * 8 + g : panel_index * kPanelRows + upper * 8 + g;
  }
};

// Keeps a lane's sums in units of its two rows' current scales, for a decoder that leaves its
// scales to the sums. That costs as much as scaling each chunk's own sums, without their registers.
template <class Decoder>
struct SumUnits {
  float scales[2] = {1, 1};

  // Before each chunk's products. The first `count` of `sums` are tiles, as in mma_bf16.
  template <class Sum>
  NYBBLE_DEVICE void enter(const typename Decoder::Loaded& chunk, Sum* sums, int count) {
    if constexpr (Decoder::kScalesSums) {
      for (int row = 0; row < 2; ++row) scales[row] = __fdividef(scales[row], chunk.scales.of[row]);
      leave(sums, count);
      for (int row = 0; row < 2; ++row) scales[row] = chunk.scales.of[row];
    }
  }

  // After the last.
  template <class Sum>
  NYBBLE_DEVICE void leave(Sum* sums, int count) const {
    if constexpr (Decoder::kScalesSums) {
#pragma unroll
      for (int i = 0; i < count; ++i) sums[i] *= scales[i / 2 % 2];
    }
  }
};

// What turns the sums of a lane's two rows into their outputs.
struct RowTerms {
  float factor[2] = {};
  float bias[2] = {};

  NYBBLE_DEVICE void load(const ProductArgs& args, int matrix, int panel_index, int g) {
    const Product& product = args.product;
    const auto* factors = reinterpret_cast<const float*>(args.panel(matrix, panel_index) +
                                                         product.weights.factors_offset());
#pragma unroll
    for (int upper = 0; upper < 2; ++upper) {
      const float* biases = product.gated && upper == 0 ? args.gate_bias : args.bias;
      const int feature = args.feature(panel_index, g, upper);
      factor[upper] = factors[upper * 8 + g];
      bias[upper] = biases != nullptr && feature < product.features
                        ? biases[int64_t{matrix} * product.features + feature]
                        : 0;
    }
  }

  // `values` is a tile's sums, as in mma_bf16, and `gains` multiplies those of each token.
  NYBBLE_DEVICE void apply(float (&values)[4], float2 gains) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = fmaf(values[i] * factor[i / 2], i % 2 == 0 ? gains.x : gains.y, bias[i / 2]);
    }
  }
};

// Within 3e-5, and the error of the hardware's tanh, in a third of the instructions of erf.
NYBBLE_DEVICE float fast_gelu(float x) {
  const float square = fminf(x * x, 36);
  float z = x * fmaf(square, fmaf(square, -0.00035152731F, 0.037005715F), 0.7975078F);
  asm("tanh.approx.f32 %0, %0;" : "+f"(z));
  return fmaf(0.5F * x, z, 0.5F * x);
}

template <Activation kActivation, int kTiles>
NYBBLE_DEVICE void activate_tiles_with(bool gated, float (&values)[kTiles][4]) {
  if (gated) {
#pragma unroll
    for (auto& tile : values) {
      tile[0] = activate_gated(kActivation, tile[0], tile[2]);
      tile[1] = activate_gated(kActivation, tile[1], tile[3]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      float& value = values[i / 4][i % 4];
      value = kActivation == Activation::gelu ? fast_gelu(value) : activate(kActivation, value);
    }
  }
}

// A gated tile's outputs replace its gate's row.
template <int kTiles>
NYBBLE_DEVICE void activate_tiles(const Product& product, float (&values)[kTiles][4]) {
  using enum Activation;
  const Activation activation = product.activation;
  if (activation == none) {
    activate_tiles_with<none>(product.gated, values);
  } else if (activation == silu) {
    activate_tiles_with<silu>(product.gated, values);
  } else if (activation == relu2) {
    activate_tiles_with<relu2>(product.gated, values);
  } else if (activation == clamped_swiglu) {
    activate_tiles_with<clamped_swiglu>(product.gated, values);
  } else if (activation == gelu_tanh) {
    activate_tiles_with<gelu_tanh>(product.gated, values);
  } else if (activation == quick_gelu) {
    activate_tiles_with<quick_gelu>(product.gated, values);
  } else if (activation == relu) {
    activate_tiles_with<relu>(product.gated, values);
  } else {
    activate_tiles_with<gelu>(product.gated, values);
  }
}

template <class Store>
NYBBLE_DEVICE void for_each_output(const ProductArgs& args, int panel_index, int g,
                                   const int (&rows)[2], const Store& store) {
  const int feature = args.feature(panel_index, g, 0);
  const bool upper = !args.product.gated && feature + 8 < args.out_columns;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (rows[i] < 0 || feature >= args.out_columns) continue;
    const int64_t index = int64_t{rows[i]} * args.out_columns + feature;
    store(index, i);
    if (upper) store(index + 8, i + 2);
  }
}

// Stores a lane's share of a tile, value by value. `rows` has the output rows of its two tokens, or
// -1 for none.
NYBBLE_DEVICE void store_tile(const ProductArgs& args, int panel_index, int g, const int (&rows)[2],
                              const float (&values)[4]) {
  if (args.out_dtype == DType::f32) {
    for_each_output(args, panel_index, g, rows, [&](int64_t index, int i) {
      static_cast<float*>(args.out)[index] = values[i];
    });
  } else {
    for_each_output(args, panel_index, g, rows, [&](int64_t index, int i) {
      static_cast<uint16_t*>(args.out)[index] = encode_bf16(values[i]);
    });
  }
}

}  // namespace nybble::cuda
