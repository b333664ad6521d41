#pragma once

// Vector types and small helpers. This folder's code lives in a namespace per instruction set.

#include <hwy/highway.h>
// Needs highway.h first.
#include <hwy/contrib/math/math-inl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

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
constexpr hn::ScalableTag<int8_t> kI8;
constexpr hn::ScalableTag<uint8_t> kU8;

// As many lanes as a vector of floats has.
template <class T>
constexpr hn::Rebind<T, hn::ScalableTag<float>> kNarrow;

using Floats = hn::Vec<decltype(kF32)>;
using Ints = hn::Vec<decltype(kI32)>;
using Bytes = hn::Vec<decltype(kU8)>;

constexpr int64_t kLanes = hn::MaxLanes(kF32);
constexpr int64_t kCacheLineBytes = 64;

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

// Over the whole range, keeping NaN. Tiny results become zero, as subnormals are slow to multiply.
HWY_INLINE Floats exponential(Floats x) {
  const Floats result = hn::Exp(kF32, hn::Min(x, splat(100)));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(hn::Lt(x, splat(-80)), result));
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
