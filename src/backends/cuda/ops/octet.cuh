#pragma once

// Eight neighbouring elements of any float type: one or two 16-byte accesses where they are aligned
// and all there, and otherwise one access each. So no kernel needs a second path for odd sizes.

#include "backends/cuda/ops/sizes.h"
#include "backends/cuda/ptx.cuh"
#include "core/numeric.h"

namespace nybble::cuda {

struct Octet {
  float at[kOctet];
};

// Loaded but not yet looked at, so that several loads can be in flight together.
struct RawOctet {
  DType dtype;
  uint32_t words[kOctet];

  NYBBLE_DEVICE Octet widen() const {
    Octet x;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const auto half = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
      x.at[i] = dtype == DType::f32    ? float_from_bits(words[i])
                : dtype == DType::bf16 ? decode_bf16(half)
                                       : decode_f16(half);
    }
    return x;
  }
};

// Elements from `index` on, of which `left` exist; the others read as zero, or in an f32
// array as `absent`.
NYBBLE_DEVICE RawOctet load_octet(const void* array, DType dtype, int64_t index, int64_t left,
                                  float absent = 0) {
  RawOctet x{dtype, {}};
  const auto* first = static_cast<const std::byte*>(array) + index * size_of(dtype);
  if (left >= kOctet && index % kOctet == 0) {
    const uint4 low = reinterpret_cast<const uint4*>(first)[0];
    const uint4 high = dtype == DType::f32 ? reinterpret_cast<const uint4*>(first)[1] : uint4{};
    return {dtype, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (dtype == DType::f32) {
      x.words[i] = i < left ? reinterpret_cast<const uint32_t*>(first)[i] : bits_of(absent);
    } else if (i < left) {
      x.words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(first)[i]} << i % 2 * 16;
    }
  }
  return x;
}

NYBBLE_DEVICE void store_octet(void* array, DType dtype, int64_t index, int64_t left,
                               const Octet& x) {
  if (left < kOctet || index % kOctet != 0) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < left) store_float(array, dtype, index + i, x.at[i]);
    }
  } else if (dtype == DType::f32) {
    auto* to = reinterpret_cast<float4*>(static_cast<float*>(array) + index);
    to[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    to[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
  } else {
    const auto pair = [&](int i) {
      return dtype == DType::bf16 ? pack_bf16(x.at[i], x.at[i + 1])
                                  : encode_f16(x.at[i]) | uint32_t{encode_f16(x.at[i + 1])} << 16;
    };
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(array) + index) = {pair(0), pair(2), pair(4),
                                                                        pair(6)};
  }
}

}  // namespace nybble::cuda
