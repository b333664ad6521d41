#pragma once

// Each format's scale rule and rounding, for host and device code. The order of the arithmetic is
// ModelOpt's (for int4, compressed-tensors'), and so are the bits. With a constant format, each
// function folds to one branch.

#include <cmath>
#include <cstdint>

#include "formats/descriptor.h"

namespace nybble {

struct BlockScale {
  float step = 1;    // value = code * step
  uint8_t byte = 0;  // What is stored, for e4m3 and e8m0 scales.
};

NYBBLE_HOST_DEVICE float round_to(DType dtype, float x) {
  if (dtype == DType::f32) return x;
  return dtype == DType::bf16 ? decode_bf16(encode_bf16(x)) : decode_f16(encode_f16(x));
}

// Keeps a divisor from being zero.
NYBBLE_HOST_DEVICE float positive_or_one(float x) { return x > 0 ? x : 1; }

NYBBLE_HOST_DEVICE float nvfp4_global_scale(float tensor_amax) {
  return positive_or_one(tensor_amax / (kE2M1Max * kE4M3Max));
}

// The scale of a block whose largest magnitude is `amax`. Only NVFP4 reads `global_scale`. `source`
// is the type that the values had, in which the reference libraries do some of their arithmetic.
NYBBLE_HOST_DEVICE BlockScale block_scale(Format format, float amax, float global_scale = 1,
                                          DType source = DType::f32) {
  const float ratio = amax / describe(format).largest_code;
  switch (format) {
    case Format::nvfp4: {
      const float scale = positive_or_one(amax / (kE2M1Max * global_scale));
      const uint8_t byte = encode_e4m3(scale < 0x1p-9F ? 0x1p-9F : scale);
      return {positive_or_one(decode_e4m3(byte) * global_scale), byte};
    }
    case Format::mxfp4:
    case Format::mxfp8: {
      // Any mantissa bit carries into the exponent, which rounds up to a power of two.
      const auto byte =
          static_cast<uint8_t>(ratio <= 0x1p-127F ? 0 : (bits_of(ratio) + 0x7FFFFF) >> 23);
      return {decode_e8m0(byte), byte};
    }
    case Format::int4: {
      const float step = round_to(source, ratio);
      const float epsilon =
          source == DType::f32 ? 0x1p-23F : (source == DType::f16 ? 0x1p-10F : 0x1p-7F);
      return {step > 0 ? step : epsilon};
    }
    default:
      return {positive_or_one(ratio)};
  }
}

NYBBLE_HOST_DEVICE uint8_t encode_integer(float x, int bits) {
  const auto limit = static_cast<float>(1 << (bits - 1));
  const float low = x > -limit ? x : -limit;
  const auto code = static_cast<int>(rintf(low < limit - 1 ? low : limit - 1));
  return static_cast<uint8_t>(code & ((1 << bits) - 1));
}

// Whether a scaled value is rounded to its source's type before it is rounded to a code.
NYBBLE_HOST_DEVICE constexpr bool rounds_twice(Format format) {
  return format == Format::fp8 || format == Format::int4;
}

NYBBLE_HOST_DEVICE uint8_t encode_element(Format format, float x, float step,
                                          DType source = DType::f32) {
  const float scaled = rounds_twice(format) ? round_to(source, x / step) : x / step;
  switch (describe(format).encoding.element) {
    case Element::e2m1:
      return encode_e2m1(scaled + 0.0F);  // The sum turns -0 into +0.
    case Element::e4m3:
      return encode_e4m3(scaled);
    case Element::int8:
      return encode_integer(scaled, 8);
    default:
      return encode_integer(scaled, 4);
  }
}

// For 4-bit and 8-bit elements. A 4-bit code is the low nibble.
NYBBLE_HOST_DEVICE float decode_element(Element element, uint8_t code) {
  switch (element) {
    case Element::e2m1:
      return decode_e2m1(code);
    case Element::e4m3:
      return decode_e4m3(code);
    case Element::int8:
      return static_cast<float>((code ^ 0x80) - 0x80);
    default:
      return static_cast<float>(((code & 0xF) ^ 8) - 8);
  }
}

// The quantize op, in three steps. `tensor_amax` is the calibrated largest magnitude, or the row's
// if there is none. A format without groups has one block per row.

NYBBLE_HOST_DEVICE float fake_quantize_step(Format format, float block_amax, float tensor_amax) {
  const bool is_static = format == Format::fp8 || format == Format::int8;
  return block_scale(format, is_static ? tensor_amax : block_amax, nvfp4_global_scale(tensor_amax))
      .step;
}

// NaN stays NaN, so that a fault upstream is not hidden.
NYBBLE_HOST_DEVICE float fake_quantize(Format format, float x, float step) {
  const Element element = describe(format).encoding.element;
  const bool is_nan = (bits_of(x) & 0x7FFFFFFF) > 0x7F800000;
  return is_nan ? x : decode_element(element, encode_element(format, x, step)) * step;
}

NYBBLE_HOST_DEVICE void fake_quantize_block(Format format, float* values, int64_t count,
                                            float tensor_amax) {
  float amax = 0;
  for (int64_t i = 0; i < count; ++i) amax = fabsf(values[i]) > amax ? fabsf(values[i]) : amax;
  const float step = fake_quantize_step(format, amax, tensor_amax);
  for (int64_t i = 0; i < count; ++i) values[i] = fake_quantize(format, values[i], step);
}

}  // namespace nybble
