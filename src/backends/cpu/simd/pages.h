#pragma once

// Into a page of the cache, and out of one that the products cannot read as it is.

#include <cstring>

#include "backends/cpu/routines.h"
#include "backends/cpu/simd/decoders.h"
#include "formats/scalars.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

// `encode` turns up to kLanes values, with their scale, into codes.
template <class Code>
HWY_INLINE void cache_codes(const HeadShape& head, const CacheTask& task, const auto& encode) {
  Code* keys = reinterpret_cast<Code*>(task.part) + 2 * task.slot;
  Code* values = reinterpret_cast<Code*>(task.part) +
                 (kPageTokens + task.slot / 2 * 2) * head.size + task.slot % 2;
  for (int64_t first = 0; first < head.size; first += kLanes) {
    const int64_t count = std::min(head.size - first, kLanes);
    Code codes[kLanes];
    encode(task.key + first, count, head.op.key_scale, codes);
    for (int64_t i = 0; i < count; i += 2) {
      std::memcpy(keys + (first + i) * kPageTokens, codes + i, 2 * sizeof(Code));
    }
    if (task.value == nullptr) continue;
    encode(task.value + first, count, head.op.value_scale, codes);
    for (int64_t i = 0; i < count; ++i) values[2 * (first + i)] = codes[i];
  }
}

// The upper halves of the lanes.
HWY_INLINE void store_bf16(hn::Vec<decltype(kU32)> bits, uint16_t* to) {
  hn::StoreU(hn::TruncateTo(kNarrow<uint16_t>, hn::ShiftRight<16>(bits)), kNarrow<uint16_t>, to);
}

inline void cache_token(const HeadShape& head, const CacheTask& task) {
  if (head.op.fp8_cache) {
    cache_codes<uint8_t>(head, task,
                         [](const float* x, int64_t count, float scale, uint8_t* codes) {
                           for (int64_t i = 0; i < count; ++i) codes[i] = encode_e4m3(x[i] / scale);
                         });
    return;
  }
  cache_codes<uint16_t>(
      head, task, [](const float* x, int64_t count, float /*scale*/, uint16_t* codes) HWY_ATTR {
        const Floats value = load_some(x, count);
        const auto bits = hn::BitCast(kU32, value);
        const auto to_even = hn::Set(kU32, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(kU32, 1));
        const auto is_nan = hn::RebindMask(kU32, hn::IsNaN(value));
        store_bf16(hn::IfThenElse(is_nan, hn::Set(kU32, ~0U), bits + to_even), codes);
      });
}

// Writes a head's part of a page as bf16 keys and values.
inline void stage_page(const HeadShape& head, const std::byte* part, uint16_t* keys) {
  const int64_t bytes = head.part_bytes();
  if (head.op.fp8_cache) {
    for (int64_t i = 0; i < bytes; i += kLanes) {
      store_bf16(hn::BitCast(kU32, load_e4m3(part + i) * splat(kE4M3Factor)), keys + i);
    }
  } else {
    std::memcpy(keys, part, bytes);
  }
  if (!head.op.keys_are_values) return;
  // Two tokens by two elements lie together in both layouts, with the middle ones swapped.
  uint16_t* values = keys + kPageTokens * head.size;
  for (int64_t i = 0; i < head.size; i += 2) {
    for (int64_t token = 0; token < kPageTokens; token += 2) {
      uint64_t block = 0;
      std::memcpy(&block, keys + i * kPageTokens + 2 * token, sizeof(block));
      const uint64_t difference = (block ^ block >> 16) & 0xFFFF0000;
      block ^= difference | difference << 16;
      std::memcpy(values + token * head.size + 2 * i, &block, sizeof(block));
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
