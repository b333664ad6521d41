#pragma once

#include <cstdint>
#include <string>

#include "nybble/format.h"

namespace nybble {

enum class Element : uint8_t { f32, f16, bf16, e4m3, e2m1, int8, int4 };
enum class ScaleType : uint8_t { none, e4m3, e8m0, f32 };

// How a matrix's numbers are held, whatever dialect they came from. Back ends see only this:
//
//   value = (code - zero point) * group scale * row scale
//
// Scales of a whole tensor or channel become row scales, and a tile's scale is repeated on each of
// its rows. So rows from different tensors can be sliced and joined freely, each keeping its
// scales.
//
//   nvfp4             e2m1, e4m3 scales, group 16
//   mxfp4, mxfp8      e2m1 or e4m3, e8m0 scales, group 32
//   fp8, fp8-channel  e4m3, no group scales
//   fp8-block         e4m3, f32 scales, group 128
//   int8              int8, no group scales; or grouped like int4
//   int4              int4, f32 scales, with or without zero points
//
// A group with f32 scales is a multiple of 32 columns.
struct Encoding {
  Element element = Element::f32;
  ScaleType scale = ScaleType::none;
  int32_t group = 0;  // Columns per group scale; 0 without group scales.
  bool zero_points = false;

  bool operator==(const Encoding&) const = default;
};

constexpr int bits_per_code(Element element) {
  switch (element) {
    case Element::f32:
      return 32;
    case Element::f16:
    case Element::bf16:
      return 16;
    case Element::e4m3:
    case Element::int8:
      return 8;
    default:
      return 4;
  }
}

constexpr bool is_quantized(const Encoding& encoding) {
  return bits_per_code(encoding.element) <= 8;
}

// The encoding that nybble's own quantizer gives `format`.
Encoding encoding_of(Format format);
std::string to_string(const Encoding& encoding);

// Between float types and the unquantized formats.
Format format_of(DType float_dtype);
DType dtype_of(Element float_element);

}  // namespace nybble
