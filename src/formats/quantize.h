#pragma once

#include <cstdint>
#include <span>

#include "formats/rows.h"
#include "nybble/format.h"

namespace nybble {

// Rows count through all axes but the last. An array of floats must be contiguous.
Rows to_rows(const Tensor& x, int64_t first_row, int64_t count);
Rows to_rows(const QuantizedTensor& x, int64_t first_row, int64_t count);

// Quantizes or converts a whole matrix of floats. Takes every encoding, also those that only other
// tools write: any group size, with or without zero points.
Rows quantize_rows(const Tensor& matrix, const Encoding& encoding);

// Fake-quantizes a row in place, as the graph's quantize op defines it.
void fake_quantize_row(Format format, std::span<float> row, float amax);

}  // namespace nybble
