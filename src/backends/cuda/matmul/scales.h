#pragma once

// How each kind of group scale sits behind a chunk's codes. A lane holds rows g and g + 8 of the
// chunk, and gets their scales as the halves of one bf16 pair. For each kind:
//
//   load      reads what the lanes of rows g and g + 8 need for the chunk's four steps
//   apply     multiplies the expanded codes of one step
//   pack_row  writes one row's scales, and returns the factor that is left for the f32 epilogue

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backends/cuda/matmul/codes.h"
#include "formats/rows.h"
#include "formats/scalars.h"

namespace nybble::cuda {

// One row on its way into a panel whose scales are still zero.
struct RowToPack {
  const Rows& rows;
  int row;
  uint8_t* codes;     // A copy of the row's codes, padded to whole chunks.
  std::byte* scales;  // Of the first chunk.
  int chunk_bytes;
  int chunks;

  template <class T>
  T stored(const Tensor& per_group, int64_t column) const {
    const int64_t group = column / rows.encoding.group;
    return column < rows.columns ? per_group.as<T>()[row * rows.groups() + group] : T{};
  }

  // Among this row's float scales.
  int largest_exponent() const {
    const auto* own = rows.scales.as<float>() + row * rows.groups();
    float largest = 0x1p-126F;
    for (int i = 0; i < rows.groups(); ++i) largest = std::max(largest, std::abs(own[i]));
    return std::ilogb(largest);
  }

  // Puts `half` in this row's half of a pair, turns the pair left, and adds it to a word.
  void deposit(int chunk, int word, uint32_t half, int turn = 0) const {
    std::byte* at = scales + ptrdiff_t{chunk} * chunk_bytes + 4 * word;
    const uint32_t pair = half << row / 8 * 16;
    uint32_t bits = 0;
    memcpy(&bits, at, sizeof bits);
    bits |= turn == 0 ? pair : rotate_left(pair, turn);
    memcpy(at, &bits, sizeof bits);
  }
};

NYBBLE_HOST_DEVICE void multiply_rows(Fragment& a, uint32_t scales) {
  for (int i = 0; i < 4; ++i) a[i] = multiply_pairs(a[i], repeat_half(scales, i % 2));
}

template <class Codes>
struct NoScales {
  struct Loaded {};

  static constexpr int bytes() { return 0; }
  NYBBLE_HOST_DEVICE static Loaded load(const std::byte* /*scales*/, int /*g*/) { return {}; }
  NYBBLE_HOST_DEVICE static void apply(Fragment& a, const Loaded& /*loaded*/, int /*step*/) {
    if (Codes::kShortfall != 0) multiply_rows(a, both_halves((127 + Codes::kShortfall) << 7));
  }
  static float pack_row(const RowToPack& /*row*/) { return 1; }
};

// One byte per `kGroup` columns, which is bits kShift to kShift + 7 of a bf16 whose other bits are
// `kFixed`. A word holds two pairs, the second turned right by eight bits.
template <int kGroup, int kShift, uint32_t kFixed>
struct ByteScales {
  static constexpr int kWords = 32 / kGroup;
  struct Loaded {
    uint32_t words[kWords];
  };

  static constexpr int bytes() { return 32 * kWords; }

  NYBBLE_HOST_DEVICE static Loaded load(const std::byte* scales, int g) {
    Loaded loaded{};
    load_words<kWords>(scales + 4 * kWords * g, loaded.words);
    return loaded;
  }

  NYBBLE_HOST_DEVICE static void apply(Fragment& a, const Loaded& loaded, int step) {
    const int group = step * 16 / kGroup;
    const uint32_t word = loaded.words[group / 2];
    multiply_rows(a, and_or(group % 2 == 0 ? word : rotate_left(word, 8),
                            both_halves(0xFF << kShift), both_halves(kFixed)));
  }

  static void deposit(const RowToPack& row, int group, uint32_t byte) {
    const int place = group % (2 * kWords);
    row.deposit(group / (2 * kWords), row.row % 8 * kWords + place / 2, byte << kShift,
                place % 2 * 24);
  }
};

// NVFP4's scales. Times 2^119, every E4M3 value but zero is a bf16 with its top exponent bits set.
template <class Codes>
struct E4M3Scales : ByteScales<16, 4, 0x7000> {
  static constexpr int kGain = 119;

  static float pack_row(const RowToPack& row) {
    const auto* stored = row.rows.scales.as<uint8_t>() + row.row * row.rows.groups();
    for (int group = 0; group < row.rows.groups(); ++group) {
      const float scale = decode_e4m3(stored[group]) * float_from_bits((127 + kGain) << 23);
      deposit(row, group, bits_of(scale) >> 20 & 0xFF);
      if (scale == 0) std::fill_n(row.codes + 2 * Codes::kBits * group, 2 * Codes::kBits, 0);
    }
    return std::ldexp(1.0F, Codes::kShortfall - kGain);
  }
};

// MX scales, relative to the row's largest. A block below 2^-246 of that becomes zero.
template <class Codes>
struct E8M0Scales : ByteScales<32, 7, 0> {
  static float pack_row(const RowToPack& row) {
    const auto* stored = row.rows.scales.as<uint8_t>() + row.row * row.rows.groups();
    const uint8_t largest = *std::max_element(stored, stored + row.rows.groups());
    for (int group = 0; group < row.rows.groups(); ++group) {
      deposit(row, group, std::max(0, 127 + Codes::kShortfall - (largest - stored[group])));
    }
    return decode_e8m0(largest);
  }
};

// MX scales for the FP8 tensor cores: a byte d per row and step, from which the E4M3 values of the
// eight magnitudes times 2^(d - 6) are built. That is exact for d from 1 to 12, so a block below
// 2^-11 of its row's largest is rounded again, at that scale.
template <class Codes>
struct E8M0Tables {
  struct Loaded {
    uint32_t words[2];
  };

  static constexpr int bytes() { return 64; }

  NYBBLE_HOST_DEVICE static Loaded load(const std::byte* scales, int g) {
    Loaded loaded{};
    load_words<2>(scales + 8 * g, loaded.words);
    return loaded;
  }

  NYBBLE_HOST_DEVICE static void apply(Fragment& a, const Loaded& loaded, int step) {
    for (int row = 0; row < 2; ++row) {
      const uint32_t d = select_bytes(loaded.words[row], 0, 0x4440 + step);
      const uint32_t low = d * 0x08080800 + 0x0C080000;
      const uint32_t high = d * 0x08080808 + 0x1C181410;
      const uint32_t q = a[row];
      const uint32_t magnitudes = q & 0x77777777;
      a[row] = and_or(q, 0x80808080, select_bytes(low, high, magnitudes));
      a[row + 2] = and_or(q << 4, 0x80808080, select_bytes(low, high, magnitudes >> 16));
    }
  }

  static float pack_row(const RowToPack& row) {
    const auto* stored = row.rows.scales.as<uint8_t>() + row.row * row.rows.groups();
    const uint8_t largest = *std::max_element(stored, stored + row.rows.groups());
    for (int group = 0; group < row.rows.groups(); ++group) {
      const int d = 12 - (largest - stored[group]);
      const int place = row.row % 8 * 8 + row.row / 8 * 4 + group % 4;
      row.scales[ptrdiff_t{group / 4} * row.chunk_bytes + place] = std::byte(std::max(d, 1));
      const auto shrink = [&](int code) {
        return encode_e2m1(std::ldexp(decode_e2m1(code), d - 1));
      };
      for (int i = 16 * group; d < 1 && i < 16 * (group + 1); ++i) {
        row.codes[i] = shrink(row.codes[i] & 15) | shrink(row.codes[i] >> 4) << 4;
      }
    }
    return std::ldexp(decode_e8m0(largest), -6);
  }
};

// Float scales for the FP8 tensor cores, one per row and chunk. Those cannot multiply the codes, so
// they are left to the sums. A block below 2^-60 of its row's largest becomes zero.
template <class Codes>
struct SumScales {
  struct Loaded {
    float of[2];
  };

  static constexpr int bytes() { return 64; }

  NYBBLE_HOST_DEVICE static Loaded load(const std::byte* scales, int g) {
    uint32_t words[2];
    load_words<2>(scales + 8 * g, words);
    return {{float_from_bits(words[0]), float_from_bits(words[1])}};
  }

  NYBBLE_HOST_DEVICE static void apply(Fragment& /*a*/, const Loaded& /*loaded*/, int /*step*/) {}

  static float pack_row(const RowToPack& row) {
    constexpr int64_t kChunkColumns = 128;
    const int exponent = row.largest_exponent();
    for (int chunk = 0; chunk < row.chunks; ++chunk) {
      float scale =
          std::ldexp(row.stored<float>(row.rows.scales, chunk * kChunkColumns), -exponent);
      if (std::abs(scale) < 0x1p-60F) {
        std::fill_n(row.codes + chunk * kChunkColumns, kChunkColumns, 0);
        scale = 1;
      }
      const int place = row.row % 8 * 2 + row.row / 8;
      memcpy(row.scales + ptrdiff_t{chunk} * row.chunk_bytes + 4 * place, &scale, sizeof scale);
    }
    return std::ldexp(1.0F, exponent);
  }
};

// Float scales, rounded to bf16 relative to a power of two for the row, and perhaps zero points.
template <class Codes>
struct FloatScales {
  int halves = 1;  // 2 if a group can end in the middle of a chunk.
  bool zero_points = false;

  struct Loaded {
    uint32_t scales[2];
    uint32_t offsets[2];
  };

  constexpr int bytes() const { return 32 * halves * (zero_points ? 2 : 1); }

  NYBBLE_HOST_DEVICE Loaded load(const std::byte* scales, int g) const {
    Loaded loaded{};
    for (int half = 0; half < 2; ++half) {
      const std::byte* at = scales + 32 * half * (halves - 1) + 4 * g;
      load_words<1>(at, &loaded.scales[half]);
      loaded.offsets[half] = make_pair(Codes::kOffset, Codes::kOffset);
      if (Codes::kInteger && zero_points) load_words<1>(at + 32 * halves, &loaded.offsets[half]);
    }
    return loaded;
  }

  NYBBLE_HOST_DEVICE static void apply(Fragment& a, const Loaded& loaded, int step) {
    for (int i = 0; Codes::kInteger && i < 4; ++i) {
      a[i] = subtract_pairs(a[i], repeat_half(loaded.offsets[step / 2], i % 2));
    }
    multiply_rows(a, loaded.scales[step / 2]);
  }

  float pack_row(const RowToPack& row) const {
    const int exponent = row.largest_exponent();
    for (int i = 0; i < row.chunks * halves; ++i) {
      const int64_t column = int64_t{i} * 64 / halves;
      const int word = i % halves * 8 + row.row % 8;
      const auto scale = row.stored<float>(row.rows.scales, column);
      row.deposit(i / halves, word, encode_bf16(std::ldexp(scale, Codes::kShortfall - exponent)));
      if (!zero_points) continue;
      const int offset = Codes::kOffset + row.stored<int8_t>(row.rows.zero_points, column);
      row.deposit(i / halves, word + 8 * halves, encode_bf16(static_cast<float>(offset)));
    }
    return std::ldexp(1.0F, exponent);
  }
};

}  // namespace nybble::cuda
