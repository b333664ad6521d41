#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "nybble/export.h"
#include "nybble/tensor.h"

namespace nybble {

// Stored by number in graphs: append only.
enum class Format : uint8_t {
  fp32,
  fp16,
  bf16,
  nvfp4,
  mxfp4,
  mxfp8,
  fp8,
  fp8_channel,
  fp8_block,
  int8,
  int4,
};

NYBBLE_API std::string_view to_string(Format format);
NYBBLE_API Format parse_format(std::string_view name);

// A host array in a 4-bit or 8-bit format, stored as ModelOpt stores it. Blocks run along the last
// axis, and a short tail is a block of its own.
struct NYBBLE_API QuantizedTensor {
  Format format;
  Shape shape;
  Tensor codes;
  Tensor scales;
  std::optional<Tensor> global_scale;  // NVFP4 only: f32, a scalar or one per matrix.

  // Checks the parts against each other.
  QuantizedTensor(Format format, Shape shape, Tensor codes, Tensor scales,
                  std::optional<Tensor> global_scale = {});

  Tensor dequantize() const;  // f32
};

// `x` is a host array of any float type, rank and strides.
NYBBLE_API QuantizedTensor quantize(const Tensor& x, Format format);

}  // namespace nybble
