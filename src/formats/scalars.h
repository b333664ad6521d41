#pragma once

// The 4-bit and 8-bit number types, for host and device code. Encoding saturates and rounds to
// nearest even.

#include <cmath>
#include <cstdint>

#include "core/numeric.h"

namespace nybble {

constexpr float kE2M1Max = 6;
constexpr float kE4M3Max = 448;

// A sign, then exponent and mantissa, with subnormals and without infinities.
template <int kExponentBits, int kMantissaBits>
struct Minifloat {
  static constexpr int kSignShift = kExponentBits + kMantissaBits;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = 127 - ((1 << (kExponentBits - 1)) - 1);
  static constexpr uint32_t kSmallestNormal = (kRebias + 1) << 23;
  // The float whose neighbours are spaced like this type's subnormals.
  static constexpr uint32_t kSubnormalGrid = kSmallestNormal + (kShift << 23);

  NYBBLE_HOST_DEVICE static float decode(uint32_t code) {
    const uint32_t magnitude = code & ((1U << kSignShift) - 1);
    const float subnormal =
        float_from_bits(kSubnormalGrid + magnitude) - float_from_bits(kSubnormalGrid);
    const uint32_t bits = magnitude >> kMantissaBits == 0 ? bits_of(subnormal)
                                                          : (magnitude << kShift) + (kRebias << 23);
    return float_from_bits(bits | (code >> kSignShift & 1) << 31);
  }

  NYBBLE_HOST_DEVICE static uint8_t encode(float x, float largest) {
    const float magnitude = fabsf(x) < largest ? fabsf(x) : largest;
    const uint32_t bits = bits_of(magnitude);
    const uint32_t subnormal =
        bits_of(magnitude + float_from_bits(kSubnormalGrid)) - kSubnormalGrid;
    const uint32_t normal =
        (bits - (kRebias << 23) + (1U << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    return static_cast<uint8_t>((bits < kSmallestNormal ? subnormal : normal) |
                                bits_of(x) >> 31 << kSignShift);
  }
};

NYBBLE_HOST_DEVICE float decode_e2m1(uint8_t code) { return Minifloat<2, 1>::decode(code); }
NYBBLE_HOST_DEVICE uint8_t encode_e2m1(float x) { return Minifloat<2, 1>::encode(x, kE2M1Max); }

NYBBLE_HOST_DEVICE float decode_e4m3(uint8_t code) {
  return (code & 0x7F) == 0x7F ? NAN : Minifloat<4, 3>::decode(code);
}
NYBBLE_HOST_DEVICE uint8_t encode_e4m3(float x) { return Minifloat<4, 3>::encode(x, kE4M3Max); }

NYBBLE_HOST_DEVICE float decode_e8m0(uint8_t code) {
  if (code == 0xFF) return NAN;
  return code == 0 ? 0x1p-127F : float_from_bits(uint32_t{code} << 23);
}

}  // namespace nybble
