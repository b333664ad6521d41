#include "formats/scalars.h"

#include <gtest/gtest.h>

#include <cmath>

namespace nybble {
namespace {

// A small float type, from its definition.
struct Definition {
  int mantissa_bits;
  int bias;
  int largest_code;
  int sign;

  double value(int code) const {
    const int exponent = code >> mantissa_bits;
    const double fraction = std::ldexp(code & ((1 << mantissa_bits) - 1), -mantissa_bits);
    return std::ldexp(fraction + (exponent == 0 ? 0 : 1), std::max(exponent, 1) - bias);
  }
};

// Tries each value, each midpoint between neighbours, and the floats on both sides of it.
void expect_nearest_even(const Definition& type, auto encode, auto decode) {
  for (int code = 0; code <= type.largest_code; ++code) {
    const auto value = static_cast<float>(type.value(code));
    ASSERT_EQ(bits_of(decode(code)), bits_of(value)) << code;
    ASSERT_EQ(bits_of(decode(code | type.sign)), bits_of(-value)) << code;
    ASSERT_EQ(encode(value), code);
    ASSERT_EQ(encode(-value), code | type.sign);
    if (code == type.largest_code) break;
    const auto tie = static_cast<float>((type.value(code) + type.value(code + 1)) / 2);
    ASSERT_EQ(encode(tie), code + code % 2);
    ASSERT_EQ(encode(-tie), (code + code % 2) | type.sign);
    ASSERT_EQ(encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(encode(std::nextafter(tie, INFINITY)), code + 1);
  }
}

TEST(Scalars, E2M1RoundsToNearestEvenAndSaturates) {
  expect_nearest_even({1, 1, 7, 8}, encode_e2m1, decode_e2m1);
  EXPECT_EQ(encode_e2m1(7), 7);
  EXPECT_EQ(encode_e2m1(-INFINITY), 15);
}

TEST(Scalars, E4M3RoundsToNearestEvenAndSaturates) {
  expect_nearest_even({3, 7, 0x7E, 0x80}, encode_e4m3, decode_e4m3);
  EXPECT_EQ(encode_e4m3(480), 0x7E);
  EXPECT_EQ(encode_e4m3(-INFINITY), 0xFE);
  EXPECT_TRUE(std::isnan(decode_e4m3(0x7F)) && std::isnan(decode_e4m3(0xFF)));
}

TEST(Scalars, F16RoundsToNearestEvenAndOverflows) {
  expect_nearest_even({10, 15, 0x7BFF, 0x8000}, encode_f16, decode_f16);
  EXPECT_EQ(encode_f16(65519.99F), 0x7BFF);
  EXPECT_EQ(decode_f16(encode_f16(65520)), INFINITY);
  EXPECT_EQ(decode_f16(encode_f16(-1e30F)), -INFINITY);
  EXPECT_TRUE(std::isnan(decode_f16(encode_f16(NAN))));
}

TEST(Scalars, BF16RoundsToNearestEvenAndKeepsNaN) {
  expect_nearest_even({7, 127, 0x7F7F, 0x8000}, encode_bf16, decode_bf16);
  EXPECT_EQ(decode_bf16(encode_bf16(3.4e38F)), INFINITY);
  EXPECT_TRUE(std::isnan(decode_bf16(encode_bf16(float_from_bits(0x7F800001)))));
}

TEST(Scalars, E8M0IsAPowerOfTwo) {
  for (int code = 0; code < 255; ++code) ASSERT_EQ(decode_e8m0(code), std::ldexp(1.0F, code - 127));
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

}  // namespace
}  // namespace nybble
