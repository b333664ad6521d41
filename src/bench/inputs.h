#pragma once

// The made-up inputs of a layer, as f32 matrices. Equal arguments give equal values.

#include <cstdint>
#include <span>

#include "nybble/tensor.h"

namespace nybble::bench {

// Under skewed routing, the experts whose number is a multiple of this get half of all choices.
constexpr int64_t kHotExpertStride = 8;

// Uniform, with a variance of 1.
Tensor random_floats(int64_t rows, int64_t columns, uint32_t seed);
Tensor router_logits(int64_t tokens, int64_t experts, int top_k, bool skewed, uint32_t seed);

inline std::span<float> row_of(const Tensor& x, int64_t row) {
  return {x.as<float>() + row * x.shape[1], static_cast<size_t>(x.shape[1])};
}

}  // namespace nybble::bench
