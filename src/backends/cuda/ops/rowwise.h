#pragma once

#include "backends/cuda/ops/sizes.h"
#include "runtime/kernel.h"

namespace nybble::cuda {

// Enqueues the quantize op. The output may be the input.
void fake_quantize_rows(const QuantizeSizes& sizes, const void* input, void* output, Stream stream);

}  // namespace nybble::cuda
