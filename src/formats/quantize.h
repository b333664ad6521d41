#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/rows.h"
#include "nybble/format.h"

namespace nybble {

// A host array of floats as rows, one per run of its last axis. Copies only if it is strided.
Rows to_rows(const Tensor& x);
// Rows count through all axes but the last.
Rows to_rows(const QuantizedTensor& x, int64_t first_row, int64_t count);

// Quantizes or converts a whole matrix of floats. Takes every encoding, also those that only other
// tools write: any group size, with or without zero points.
Rows quantize_rows(const Tensor& matrix, const Encoding& encoding);

// Fake-quantizes a row in place, as the graph's quantize op defines it.
void fake_quantize_row(Format format, std::span<float> row, float amax);

}  // namespace nybble
