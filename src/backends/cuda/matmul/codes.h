#pragma once

// How each element type sits in a lane's registers. A fragment is the four pairs of slots that a
// lane gives to one 16 x 16 tensor-core step. For each type:
//
//   merge   packs four pairs of stored codes into kBits / 4 words, kBits being a slot's share
//   expand  turns those into bf16 pairs worth (value + kOffset) * 2^-kShortfall
//
// Float codes are not converted: their bits are moved to where bf16 has its sign and its lowest
// exponent bits. That gets zero and subnormals right, and the scale's multiply repays the
// shortfall.

#include <array>
#include <cstdint>

#include "backends/cuda/matmul/mma.h"
#include "backends/cuda/matmul/pairs.h"

namespace nybble::cuda {

using Fragment = uint32_t[4];

struct E2M1Codes {
  static constexpr Mma kMma = Mma::bf16;
  static constexpr int kBits = 4;
  static constexpr int kShortfall = 126;
  static constexpr int kOffset = 0;
  static constexpr bool kInteger = false;

  // The 32 bits are scattered so that eight codes come out in nine instructions.
  NYBBLE_HOST_DEVICE static void expand(const uint32_t* words, Fragment& a) {
    constexpr uint32_t kMask = both_halves(0x81C0);
    const uint32_t q = words[0];
    a[0] = q & kMask;
    a[1] = q << 4 & kMask;
    a[2] = rotate_left(q, 10) & kMask;
    a[3] = and_or(rotate_left(q, 14), both_halves(0x8180), q << 6 & both_halves(0x0040));
  }

  static void merge(const Fragment& pairs, uint32_t* words) {
    // Each stored bit goes wherever `expand` fetches it from.
    static const auto kScatter = [] {
      std::array<std::array<uint32_t, 256>, 4> table{};
      for (int bit = 0; bit < 32; ++bit) {
        const uint32_t word = 1U << bit;
        Fragment a;
        expand(&word, a);
        for (int i = 0; i < 4; ++i) {
          const uint32_t nibbles = (a[i] >> 6 & both_halves(7)) | (a[i] >> 12 & both_halves(8));
          for (uint32_t byte = 0; byte < 256; ++byte) {
            if ((byte & (nibbles | nibbles >> 12)) != 0) table[i][byte] |= word;
          }
        }
      }
      return table;
    }();
    words[0] = kScatter[0][pairs[0]] | kScatter[1][pairs[1]] | kScatter[2][pairs[2]] |
               kScatter[3][pairs[3]];
  }
};

// Two adjacent bytes, each at the bottom of a half.
constexpr uint32_t spread_bytes(uint32_t pair) { return (pair & 0xFF) | (pair & 0xFF00) << 8; }

struct E4M3Codes {
  static constexpr Mma kMma = Mma::bf16;
  static constexpr int kBits = 8;
  static constexpr int kShortfall = 120;
  static constexpr int kOffset = 0;
  static constexpr bool kInteger = false;

  NYBBLE_HOST_DEVICE static void expand(const uint32_t* words, Fragment& a) {
    for (int i = 0; i < 2; ++i) {
      const uint32_t q = words[i];
      a[2 * i] = q & both_halves(0x87F0);
      a[2 * i + 1] = and_or(q << 4, both_halves(0x80F0), q >> 4 & both_halves(0x0700));
    }
  }

  static void merge(const Fragment& pairs, uint32_t* words) {
    for (int i = 0; i < 2; ++i) {
      const uint32_t x = spread_bytes(pairs[2 * i]);
      const uint32_t y = spread_bytes(pairs[2 * i + 1]);
      words[i] = (x & both_halves(0x80)) << 8 | (x & both_halves(0x7F)) << 4 |
                 (y & both_halves(0x80)) << 4 | (y & both_halves(0x70)) << 8 |
                 (y & both_halves(0x0F));
    }
  }
};

// bf16 128, whose mantissa counts in ones.
constexpr uint32_t kIntegerBase = both_halves(0x4300);

struct Int4Codes {
  static constexpr Mma kMma = Mma::bf16;
  static constexpr int kBits = 4;
  static constexpr int kShortfall = 0;
  static constexpr int kOffset = 128 + 8;
  static constexpr bool kInteger = true;

  NYBBLE_HOST_DEVICE static void expand(const uint32_t* words, Fragment& a) {
    for (int i = 0; i < 4; ++i) a[i] = and_or(words[0] >> 4 * i, both_halves(0xF), kIntegerBase);
  }

  static void merge(const Fragment& pairs, uint32_t* words) {
    words[0] = 0x88888888;  // From signed to offset by 8.
    for (int i = 0; i < 4; ++i) words[0] ^= ((pairs[i] & 0xF) | pairs[i] >> 4 << 16) << 4 * i;
  }
};

struct Int8Codes {
  static constexpr Mma kMma = Mma::bf16;
  static constexpr int kBits = 8;
  static constexpr int kShortfall = 0;
  static constexpr int kOffset = 0;
  static constexpr bool kInteger = true;

  // 128 plus the low seven bits, less 128 or, if the sign bit is set, 256.
  NYBBLE_HOST_DEVICE static void expand(const uint32_t* words, Fragment& a) {
    for (int i = 0; i < 4; ++i) {
      const uint32_t q = words[i / 2] >> 8 * (i % 2);
      a[i] = subtract_pairs(and_or(q, both_halves(0x7F), kIntegerBase),
                            and_or(q, both_halves(0x80), kIntegerBase));
    }
  }

  static void merge(const Fragment& pairs, uint32_t* words) {
    for (int i = 0; i < 2; ++i) {
      words[i] = spread_bytes(pairs[2 * i]) | spread_bytes(pairs[2 * i + 1]) << 8;
    }
  }
};

// Codes that the tensor cores take as they are.
template <Mma kType>
struct NativeCodes {
  static constexpr Mma kMma = kType;
  static constexpr int kBits = 16;
  static constexpr int kShortfall = 0;
  static constexpr int kOffset = 0;
  static constexpr bool kInteger = false;

  NYBBLE_HOST_DEVICE static void expand(const uint32_t* words, Fragment& a) {
    for (int i = 0; i < 4; ++i) a[i] = words[i];
  }

  static void merge(const Fragment& pairs, uint32_t* words) {
    for (int i = 0; i < 4; ++i) words[i] = pairs[i];
  }
};

// E2M1 for the FP8 tensor cores. A word has one row's eight codes of a step: their magnitudes as
// nibbles, which select from a table of bytes, and their signs where those bytes need them. The
// table depends on the scale, so E8M0Tables finishes the job.
struct E2M1Selectors {
  static constexpr Mma kMma = Mma::e4m3;
  static constexpr int kBits = 8;

  NYBBLE_HOST_DEVICE static void expand(const uint32_t* words, Fragment& a) {
    for (int i = 0; i < 4; ++i) a[i] = words[i % 2];
  }

  static void merge(const Fragment& pairs, uint32_t* words) {
    const auto signs = [](uint32_t four) {  // Each at bit 3 of a byte.
      const uint32_t two = spread_bytes(four);
      return (two & both_halves(0x08)) | (two & both_halves(0x80)) << 4;
    };
    for (int row = 0; row < 2; ++row) {
      words[row] = ((pairs[row] | pairs[row + 2] << 16) & 0x77777777) | signs(pairs[row]) << 4 |
                   signs(pairs[row + 2]);
    }
  }
};

}  // namespace nybble::cuda
