#pragma once

// Two bf16 values in one word, the lower column in the low half. The host gets the same bits as the
// device, so that the decoders can be tested without a GPU.

#include <cstdint>

#include "core/numeric.h"

namespace nybble::cuda {

constexpr uint32_t both_halves(uint32_t half) { return half * 0x10001; }
constexpr uint32_t rotate_left(uint32_t x, int bits) { return x << bits | x >> (32 - bits); }

NYBBLE_HOST_DEVICE uint32_t make_pair(float low, float high) {
  return encode_bf16(low) | uint32_t{encode_bf16(high)} << 16;
}
NYBBLE_HOST_DEVICE float pair_half(uint32_t pair, int half) {
  return decode_bf16(pair >> 16 * half);
}

#ifdef __CUDA_ARCH__

NYBBLE_HOST_DEVICE __nv_bfloat162 as_bf16x2(uint32_t pair) {
  return *reinterpret_cast<const __nv_bfloat162*>(&pair);
}
NYBBLE_HOST_DEVICE uint32_t as_word(__nv_bfloat162 pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}
// Costs nothing: the instruction that uses it selects the half.
NYBBLE_HOST_DEVICE uint32_t repeat_half(uint32_t pair, int half) {
  return as_word(half == 0 ? __low2bfloat162(as_bf16x2(pair)) : __high2bfloat162(as_bf16x2(pair)));
}
NYBBLE_HOST_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return as_word(__hmul2_rn(as_bf16x2(a), as_bf16x2(b)));
}
NYBBLE_HOST_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return as_word(__hsub2_rn(as_bf16x2(a), as_bf16x2(b)));
}
// Given two constants, the compiler would spend two instructions.
NYBBLE_HOST_DEVICE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t others) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(x), "r"(mask), "r"(others));
  return result;
}
// Byte i of the result is the byte of `high`:`low` that nibble i of `selectors`, below 8, names.
NYBBLE_HOST_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

#else

NYBBLE_HOST_DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t table = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (table >> 8 * (selectors >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}
NYBBLE_HOST_DEVICE uint32_t repeat_half(uint32_t pair, int half) {
  return both_halves(pair >> 16 * half & 0xFFFF);
}
NYBBLE_HOST_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return make_pair(pair_half(a, 0) * pair_half(b, 0), pair_half(a, 1) * pair_half(b, 1));
}
NYBBLE_HOST_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return make_pair(pair_half(a, 0) - pair_half(b, 0), pair_half(a, 1) - pair_half(b, 1));
}
NYBBLE_HOST_DEVICE uint32_t and_or(uint32_t x, uint32_t mask, uint32_t others) {
  return (x & mask) | others;
}

#endif

// What one instruction loads or stores.
template <int kWords>
struct alignas(4 * kWords) Words {
  uint32_t at[kWords];
};

template <int kWords>
NYBBLE_HOST_DEVICE void load_words(const std::byte* from, uint32_t* to) {
#ifdef __CUDA_ARCH__
  const auto words = *reinterpret_cast<const Words<kWords>*>(from);
#else
  Words<kWords> words{};
  memcpy(&words, from, sizeof words);
#endif
  for (int i = 0; i < kWords; ++i) to[i] = words.at[i];
}

}  // namespace nybble::cuda
