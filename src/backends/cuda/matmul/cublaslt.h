#pragma once

// The one product that nybble asks of cuBLASLt, which is loaded only if a card has a use for it.

#include <cstdint>

#include "nybble/format.h"
#include "runtime/kernel.h"

namespace nybble::cuda {

constexpr const char* kCublasLtFile = "libcublasLt.so.13";
constexpr int64_t kCublasLtScratchBytes = 32 << 20;

// Row-major codes, and their scales at swizzled_scale.
struct ScaledMatrix {
  std::byte* codes = nullptr;
  uint8_t* scales = nullptr;
  int64_t rows = 0;
};

// out [x.rows, weights.rows] = x weights^T, in bf16. Both are in `format`: nvfp4 or mxfp8.
struct ScaledProduct {
  Format format = Format::nvfp4;
  ScaledMatrix weights;
  ScaledMatrix x;
  int columns = 0;
  uint16_t* out = nullptr;
};

// Enqueues on the current GPU. The library must already be in the process.
void multiply_with_cublaslt(const ScaledProduct& product, void* scratch, Stream stream);

}  // namespace nybble::cuda
