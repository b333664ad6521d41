#pragma once

// Vector types and small helpers. This folder's code lives in a namespace per instruction set.

#include <hwy/highway.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include "backends/cpu/routines.h"

#ifndef NYBBLE_SET
#define NYBBLE_SET baseline
#endif

// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define NYBBLE_UNROLL _Pragma("GCC unroll 64")

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<int16_t> kI16;
constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16;
constexpr hn::ScalableTag<int8_t> kI8;
constexpr hn::ScalableTag<uint8_t> kU8;

// As many lanes as a vector of floats has.
template <class T>
constexpr hn::Rebind<T, hn::ScalableTag<float>> kNarrow;

using Floats = hn::Vec<decltype(kF32)>;
using Ints = hn::Vec<decltype(kI32)>;
using Bytes = hn::Vec<decltype(kU8)>;

constexpr int64_t kLanes = hn::MaxLanes(kF32);
constexpr int64_t kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
constexpr int64_t kCacheLineBytes = 64;
// Whether the set holds bf16 dot products. A plan asks for them only if the processor has them too.
constexpr bool kBf16Dots = HWY_TARGET == HWY_AVX3_ZEN4;

HWY_INLINE Floats splat(float x) { return hn::Set(kF32, x); }

template <class T>
HWY_INLINE auto load_narrow(const void* from) {
  return hn::LoadU(kNarrow<T>, static_cast<const T*>(from));
}

// With `count` lanes left in an array: reads zeros past its end, and writes nothing there.
HWY_INLINE Floats load_some(const float* from, int64_t count) {
  if (count >= kLanes) return hn::LoadU(kF32, from);
  return count > 0 ? hn::LoadN(kF32, from, count) : hn::Zero(kF32);
}

HWY_INLINE void store_some(Floats x, float* to, int64_t count) {
  if (count >= kLanes) return hn::StoreU(x, kF32, to);
  hn::StoreN(x, kF32, to, count);
}

// The addresses need not be valid. Calls should be spread evenly through the work, as a burst of
// them fills the queue of misses and stalls the core.
template <int64_t kBytes = kCacheLineBytes>
HWY_INLINE void prefetch(const void* base, int64_t offset_bytes = 0) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset_bytes;
  NYBBLE_UNROLL
  for (int64_t i = 0; i < kBytes; i += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + i));
  }
}

// sum + a . b, within each lane: a word holds one f32 or two bf16 values.
template <Precision kPrecision>
HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  if constexpr (kPrecision == Precision::f32) {
    return hn::MulAdd(a, b, sum);
  } else {
    Floats unused = sum;
    return hn::ReorderWidenMulAccumulate(kF32, hn::BitCast(kBf16, a), hn::BitCast(kBf16, b), sum,
                                         unused);
  }
}

// Writes kLanes values, as f32 or as bf16, at column `column` of an array of words.
template <Precision kPrecision>
HWY_INLINE void store_words(Floats x, float* words, int64_t column) {
  if constexpr (kPrecision == Precision::f32) {
    hn::StoreU(x, kF32, words + column);
  } else {
    const auto bits = hn::BitCast(kNarrow<uint16_t>, hn::DemoteTo(kNarrow<hwy::bfloat16_t>, x));
    hn::StoreU(bits, kNarrow<uint16_t>, reinterpret_cast<uint16_t*>(words) + column);
  }
}

// Over the whole range, keeping NaN. Tiny results become zero, as subnormals are slow to multiply.
// e^x = 2^n e^r, where |r| <= ln 2 / 2 and seven terms of the series are within 2e-7.
HWY_INLINE Floats exponential(Floats x) {
  const Floats limit = splat(89);
  x = hn::IfThenElse(hn::Gt(x, limit), limit, x);
  // Adding this rounds to an integer, and leaves the exponent field of 2^n in the lowest bits.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats shifted = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Floats r = hn::NegMulAdd(shifted - rounder, splat(std::numbers::ln2_v<float>), x);
  Floats series = splat(1.0F / 720);
  NYBBLE_UNROLL
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, splat(term));
  }
  const Floats power = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-80)), series * power);
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
