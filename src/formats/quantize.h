#pragma once

#include <cstdint>
#include <span>

#include "formats/rows.h"
#include "nybble/format.h"

namespace nybble {

// Rows count through all axes but the last. An array of floats must be contiguous.
Rows to_rows(const Tensor& x, int64_t first_row, int64_t count);
Rows to_rows(const QuantizedTensor& x, int64_t first_row, int64_t count);

// Fake-quantizes a row in place, as the graph's quantize op defines it.
void fake_quantize_row(Format format, std::span<float> row, float amax);

}  // namespace nybble
