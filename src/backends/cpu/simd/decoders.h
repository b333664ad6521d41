#pragma once

// One decoder per element type, reading a vector of a panel's rows from `row` on. Each gives
// floats, and those with integer dot products also give unsigned bytes, which exceed the code by
// code_bias(). Powers of two that are cheaper to leave out are applied once, by the epilogue.

#include <array>
#include <bit>

#include "backends/cpu/layout.h"
#include "backends/cpu/simd/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {

constexpr float kE4M3Factor = 256;

// With a spare exponent bit, an e4m3 is an f16 that is kE4M3Factor too small, subnormals included.
HWY_INLINE Floats load_e4m3(const std::byte* from) {
  const auto widened = hn::PromoteTo(kNarrow<int16_t>, load_narrow<int8_t>(from));
  const auto bits = hn::AndNot(hn::Set(kNarrow<int16_t>, 0x4000), hn::ShiftLeft<7>(widened));
  return hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::float16_t>, bits));
}

// One of the two bf16 values in each lane.
HWY_INLINE Floats widen_bf16(Floats pairs, int64_t half) {
  const auto bits = hn::BitCast(kU32, pairs);
  return hn::BitCast(kF32, half == 0 ? hn::ShiftLeft<16>(bits) : bits & hn::Set(kU32, 0xFFFF0000));
}

// The smallest e8m0 scale, 2^-127, is subnormal and counts as zero.
HWY_INLINE Floats load_scales(ScaleType type, const std::byte* header, int64_t row) {
  if (type == ScaleType::none) return splat(1);
  if (type == ScaleType::e4m3) return load_e4m3(header + row);
  if (type == ScaleType::f32) return load_narrow<float>(header + row * sizeof(float));
  const auto exponents = hn::PromoteTo(kU32, load_narrow<uint8_t>(header + row));
  return hn::BitCast(kF32, hn::ShiftLeft<23>(exponents));
}

HWY_INLINE Floats load_zero_points(const PanelShape& shape, const std::byte* header, int64_t row) {
  if (!shape.encoding.zero_points) return splat(0);
  const auto zero_points = load_narrow<int8_t>(header + shape.zero_points_offset + row);
  return hn::ConvertTo(kF32, hn::PromoteTo(kI32, zero_points));
}

// What the decoders leave out.
inline float decoder_factor(const Encoding& encoding) {
  return (encoding.element == Element::e4m3 ? kE4M3Factor : 1) *
         (encoding.element == Element::e2m1 ? 0.5F : 1) *
         (encoding.scale == ScaleType::e4m3 ? kE4M3Factor : 1);
}

// Unchecked, for AVX-512, whose look-ups ignore the high bits of an index.
template <class Vector>
HWY_INLINE auto as_indices(Vector x) {
  return decltype(hn::IndicesFromVec(hn::DFromV<Vector>(), x)){x.raw};
}

constexpr int32_t code_bias(Element element) {
  return element == Element::e2m1 ? 12 : 1 << (bits_per_code(element) - 1);
}

template <Element kElement>
HWY_INLINE const std::byte* unit_at(const std::byte* codes, int64_t unit, int64_t row) {
  return codes + (unit * kPanelRows + row) * unit_bytes(kElement);
}

// Columns 4 * quad to 4 * quad + 3, in the bytes of each row's lane.
template <Element kElement>
HWY_INLINE Bytes load_quad(const std::byte* codes, int64_t quad, int64_t row) {
  if constexpr (kElement == Element::int8) {
    return hn::BitCast(kU8, load_narrow<uint32_t>(unit_at<kElement>(codes, quad, row)));
  } else {
    const auto word = load_narrow<uint32_t>(unit_at<kElement>(codes, quad / 2, row));
    const Bytes bytes = hn::BitCast(kU8, quad % 2 == 0 ? word : hn::ShiftRight<4>(word));
    const Bytes nibbles = bytes & hn::Set(kU8, 0xF);
    if constexpr (kElement == Element::int4) return nibbles;
    const Bytes biased = hn::Dup128VecFromValues(kU8, 12, 13, 14, 15, 16, 18, 20, 24,  //
                                                 12, 11, 10, 9, 8, 6, 4, 0);
    // The table repeats every 16 bytes, so a look-up in the whole vector needs no mask.
    if constexpr (kLanes == 16) return hn::TableLookupLanes(biased, as_indices(bytes));
    return hn::TableLookupBytes(biased, nibbles);
  }
}

template <Element kElement>
HWY_INLINE Floats load_column(const std::byte* codes, int64_t column, int64_t row,
                              Floats zero_points) {
  if constexpr (kElement == Element::f32) {
    return load_narrow<float>(unit_at<kElement>(codes, column, row));
  } else if constexpr (kElement == Element::f16) {
    const auto bits = load_narrow<uint16_t>(unit_at<kElement>(codes, column, row));
    return hn::PromoteTo(kF32, hn::BitCast(kNarrow<hwy::float16_t>, bits));
  } else if constexpr (kElement == Element::bf16) {
    return widen_bf16(load_narrow<float>(unit_at<kElement>(codes, column / 2, row)), column % 2);
  } else if constexpr (kElement == Element::e4m3) {
    return load_e4m3(unit_at<kElement>(codes, column, row));
  } else if constexpr (kElement == Element::e2m1 && kLanes == 16) {
    static constexpr float kDoubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    const auto word = load_narrow<int32_t>(unit_at<kElement>(codes, column / 8, row));
    const Ints code = hn::ShiftRightSame(word, column % 4 * 8 + column / 4 % 2 * 4);
    const Ints doubled = hn::BitCast(kI32, hn::LoadU(kF32, kDoubled));
    return hn::BitCast(kF32, hn::TableLookupLanes(doubled, as_indices(code)));
  } else {
    const Ints quad = hn::BitCast(kI32, load_quad<kElement>(codes, column / 4, row));
    const Ints code = hn::ShiftRightSame(quad, column % 4 * 8) & hn::Set(kI32, 0xFF);
    return hn::ConvertTo(kF32, code) - (zero_points + splat(code_bias(kElement)));
  }
}

// The high or the low byte of each unsigned e4m3 code as a bf16, kE4M3Factor too small.
constexpr std::array<uint8_t, 128> e4m3_table(int shift) {
  std::array<uint8_t, 128> table{};
  for (int code = 0; code < 128; ++code) {
    const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
    table[code] = std::bit_cast<uint32_t>(static_cast<float>(steps) / 512 / kE4M3Factor) >> shift;
  }
  return table;
}

// Orders the codes of two columns so that interleaving gives the pairs of 16 rows from the lower
// half of every 16 bytes, and the pairs of the other rows from the upper half.
constexpr std::array<uint8_t, 2 * kPanelRows> pair_order() {
  std::array<uint8_t, 2 * kPanelRows> order{};
  for (int i = 0; i < 2 * kPanelRows; ++i) {
    order[i] = i % 2 * kPanelRows + i / 8 % 2 * 16 + i / 16 * 4 + i / 2 % 4;
  }
  return order;
}

// Columns 2 * pair and the next, as bf16. For vectors of 64 bytes.
template <Element kElement>
HWY_INLINE Floats load_pair(const std::byte* codes, int64_t pair, int64_t row) {
  if constexpr (kElement == Element::bf16) {
    return load_narrow<float>(unit_at<kElement>(codes, pair, row));
  } else {
    static constexpr auto kOrder = pair_order();
    static constexpr std::array kTables{e4m3_table(16), e4m3_table(24)};
    const auto load = [](const void* from)
                          HWY_ATTR { return hn::LoadU(kU8, static_cast<const uint8_t*>(from)); };
    const Bytes both = hn::TableLookupLanes(load(unit_at<kElement>(codes, 2 * pair, 0)),
                                            as_indices(load(kOrder.data())));
    const auto look_up = [&](const auto& table) HWY_ATTR {
      return hn::TwoTablesLookupLanes(load(&table[0]), load(&table[64]), as_indices(both));
    };
    const Bytes low = look_up(kTables[0]);
    const Bytes high = hn::OrAnd(look_up(kTables[1]), both, hn::Set(kU8, 0x80));
    return hn::BitCast(
        kF32, row == 0 ? hn::InterleaveLower(kU8, low, high) : hn::InterleaveUpper(kU8, low, high));
  }
}

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
