#pragma once

#include <cmath>
#include <cstdint>

#include "core/numeric.h"
#include "nybble/tensor.h"

namespace nybble {

// From any type to any other by way of f32, or to the same as a copy. A float becomes an integer
// as in `store_number`.
struct CastOp {
  static constexpr const char* kName = "cast";

  DType dtype = DType::f32;

  void visit(auto&& field) { field("dtype", dtype); }
};

// Element `index` of an array of any type.
NYBBLE_HOST_DEVICE float load_number(const void* array, DType dtype, int64_t index) {
  switch (dtype) {
    case DType::i64:
      return static_cast<float>(static_cast<const int64_t*>(array)[index]);
    case DType::i32:
      return static_cast<float>(static_cast<const int32_t*>(array)[index]);
    case DType::i8:
      return static_cast<const int8_t*>(array)[index];
    case DType::u8:
      return static_cast<const uint8_t*>(array)[index];
    default:
      return load_float(array, dtype, index);
  }
}

// An integer type takes x without its fraction, held to +-2^30, and then its low bits. NaN gives 0.
NYBBLE_HOST_DEVICE void store_number(void* array, DType dtype, int64_t index, float x) {
  if (is_float(dtype)) return store_float(array, dtype, index, x);
  constexpr float kLimit = 0x1p30F;
  const auto whole = static_cast<int32_t>(fabsf(x) <= kLimit ? x
                                          : x > 0            ? kLimit
                                          : x < 0            ? -kLimit
                                                             : 0);
  if (dtype == DType::i64) {
    static_cast<int64_t*>(array)[index] = whole;
  } else if (dtype == DType::i32) {
    static_cast<int32_t*>(array)[index] = whole;
  } else {
    static_cast<uint8_t*>(array)[index] = static_cast<uint8_t>(whole);
  }
}

}  // namespace nybble
