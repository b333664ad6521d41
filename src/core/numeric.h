#pragma once

// Integer helpers and the 16-bit float types, for host and device code.

#include <cstdint>
#include <cstring>

#include "nybble/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define NYBBLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NYBBLE_HOST_DEVICE inline
#endif

namespace nybble {

template <class A, class B>
NYBBLE_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
NYBBLE_HOST_DEVICE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

NYBBLE_HOST_DEVICE uint32_t bits_of(float x) {
  uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

NYBBLE_HOST_DEVICE float float_from_bits(uint32_t bits) {
  float x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}

NYBBLE_HOST_DEVICE float decode_bf16(uint16_t bits) {
  return float_from_bits(uint32_t{bits} << 16);
}

// Rounds to nearest even.
NYBBLE_HOST_DEVICE uint16_t encode_bf16(float x) {
#ifdef __CUDA_ARCH__
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
  const uint32_t bits = bits_of(x);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return static_cast<uint16_t>((is_nan ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
#endif
}

NYBBLE_HOST_DEVICE float decode_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  const uint32_t magnitude = (bits & 0x7FFFU) << 13;
  const uint32_t widened = magnitude >= 0x0F800000 ? magnitude | 0x7F800000
                                                   : bits_of(float_from_bits(magnitude) * 0x1p112F);
  return float_from_bits(widened | (bits & 0x8000U) << 16);
#endif
}

// Rounds to nearest even.
NYBBLE_HOST_DEVICE uint16_t encode_f16(float x) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(x));
#else
  const uint32_t magnitude = bits_of(x) & 0x7FFFFFFF;
  uint32_t code = 0;
  if (magnitude >= bits_of(65536.0F)) {
    code = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  } else if (magnitude < bits_of(0x1p-14F)) {
    // Floats next to 0.5 are spaced like f16's subnormals, so the addition does the rounding.
    code = bits_of(float_from_bits(magnitude) + 0.5F) - bits_of(0.5F);
  } else {
    code = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(code | (bits_of(x) >> 16 & 0x8000));
#endif
}

// Element `index` of an array whose float type is known only at run time.
NYBBLE_HOST_DEVICE float load_float(const void* array, DType dtype, int64_t index) {
  if (dtype == DType::f32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::bf16 ? decode_bf16(bits) : decode_f16(bits);
}

NYBBLE_HOST_DEVICE void store_float(void* array, DType dtype, int64_t index, float x) {
  if (dtype == DType::f32) {
    static_cast<float*>(array)[index] = x;
  } else {
    static_cast<uint16_t*>(array)[index] = dtype == DType::bf16 ? encode_bf16(x) : encode_f16(x);
  }
}

}  // namespace nybble
