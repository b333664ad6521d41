#pragma once

// The operands of Blackwell's block-scaled products, for host and device code.
//
// Weights stay in the one packed layout, and a lane turns them into such operands as it reads them.
// The products allow any order of the blocks, and of the columns within a block, if both operands
// keep to it. So the order is the one that costs the weights least, and the activations follow it
// as they are encoded. For each pairing:
//
//   weights      a lane's operands for a chunk of a panel
//   column       the column of the chunk that lies at a place of the operands
//   scale, code  how activations are encoded

#include <cstddef>
#include <cstdint>

#include "backends/cuda/matmul/decoder.h"
#include "formats/block_codec.h"

namespace nybble::cuda {

constexpr int kRunColumns = 16;

// What a lane gives to one instruction for the weights. Lanes 4g and 4g + 1 give the scales of rows
// g and g + 8.
struct ScaledFragment {
  Fragment codes;
  uint32_t scales;
};

// Of a fragment's pair that E2M1Codes has expanded: each half's code, at bits 6 to 9.
NYBBLE_HOST_DEVICE uint32_t gather_codes(uint32_t pair) {
  return (pair | pair >> 6) & both_halves(0x03C0);
}

// A step's scale of this lane's row, as the decoder would multiply `bf16` by it.
template <class Decoder>
NYBBLE_HOST_DEVICE uint32_t times_scale(uint32_t bf16, const std::byte* chunk, int lane, int step) {
  const Decoder decoder{};
  Fragment rows = {both_halves(bf16), both_halves(bf16)};
  decoder.scales.apply(rows, decoder.scales.load(chunk + Decoder::kCodeBytes, lane / 4), step);
  return lane % 2 == 0 ? rows[0] : rows[1];
}

// NVFP4 weights by NVFP4 activations: one instruction for a chunk.
struct Nvfp4Pairing {
  using Decoder = cuda::Decoder<E2M1Codes, E4M3Scales>;
  static constexpr Format kFormat = Format::nvfp4;  // Of the activations.
  static constexpr int kCodeBits = 4;
  static constexpr int kBlockColumns = 16;
  static constexpr int kInstructions = 1;
  // What the decoder's weights fall short by, and the rows' factors therefore make up for.
  static constexpr float kGain = 0x1p-7F;

  // The place of each step's block, and the other way round.
  static constexpr int run_place(int step) { return step % 2 * 2 + step / 2; }

  static constexpr int column(int place) {
    return run_place(place / 16) * 16 + place / 8 % 2 * 4 + place / 2 % 2 * 2 + place % 2 * 8 +
           place / 4 % 2;
  }

  // A register has eight codes of one row and block, which two lanes of the layout share.
  NYBBLE_HOST_DEVICE static void weights(const std::byte* chunk, int lane,
                                         ScaledFragment (&a)[kInstructions]) {
    uint32_t words[2][2];
    for (int i = 0; i < 2; ++i) {
      const int holder = lane / 4 * 4 + lane % 2 * 2 + i;
      load_words<2>(chunk + Decoder::word_offset(holder, 0) + lane / 2 % 2 * 8, words[i]);
    }
    for (int half = 0; half < 2; ++half) {
      Fragment first;
      Fragment second;
      E2M1Codes::expand(&words[0][half], first);
      E2M1Codes::expand(&words[1][half], second);
      for (int row = 0; row < 2; ++row) {
        const auto byte = [&](const Fragment& pairs) {
          return gather_codes(pairs[row]) + (gather_codes(pairs[row + 2]) << 4);
        };
        a[0].codes[2 * half + row] = (byte(first) >> 6) + (byte(second) << 2);
      }
    }
    a[0].scales = 0;
    for (int step = 0; step < kChunkSteps; ++step) {
      // Times 2^-120, a bf16 has the bits of its E4M3 code.
      constexpr uint32_t kUndoGain = (127 - E4M3Scales<E2M1Codes>::kGain) << 7;
      const uint32_t scale = times_scale<Decoder>(kUndoGain, chunk, lane, step);
      const uint32_t code = multiply_pairs(scale, both_halves((127 - 120) << 7)) >> 20;
      a[0].scales += code << 8 * run_place(step);
    }
  }

  // Of values that are already on this grid. A coarse subnormal scale may have left no code at 6.
  NYBBLE_HOST_DEVICE static BlockScale scale(float amax, float global_scale) {
    const BlockScale nearest = block_scale(kFormat, amax, global_scale);
    if (nearest.byte != 1 || amax < 7 * nearest.step) return nearest;
    return {2 * nearest.step, 2};
  }

  NYBBLE_HOST_DEVICE static uint32_t code(float x) { return encode_e2m1(x); }
};

// MXFP4 weights by MXFP8 activations: two instructions for a chunk, each code in a byte.
struct MxPairing {
  using Decoder = cuda::Decoder<E2M1Codes, E8M0Scales>;
  static constexpr Format kFormat = Format::mxfp8;
  static constexpr int kCodeBits = 8;
  static constexpr int kBlockColumns = 32;
  static constexpr int kInstructions = 2;
  static constexpr float kGain = 1;

  static constexpr int run_place(int step) { return step; }

  static constexpr int column(int place) {
    return place / 16 * 16 + place / 4 % 4 * 2 + place % 2 * 8 + place / 2 % 2;
  }

  // The instruction takes E2M1 in bits 2 to 5.
  NYBBLE_HOST_DEVICE static void weights(const std::byte* chunk, int lane,
                                         ScaledFragment (&a)[kInstructions]) {
    uint32_t words[kChunkSteps];
    load_words<kChunkSteps>(chunk + Decoder::word_offset(lane, 0), words);
    for (int step = 0; step < kChunkSteps; ++step) {
      Fragment pairs;
      E2M1Codes::expand(&words[step], pairs);
      for (int row = 0; row < 2; ++row) {
        a[step / 2].codes[step % 2 * 2 + row] =
            (gather_codes(pairs[row]) >> 4) + (gather_codes(pairs[row + 2]) << 4);
      }
    }
    for (int i = 0; i < kInstructions; ++i) {
      constexpr uint32_t kShortfall = (127 - E2M1Codes::kShortfall) << 7;
      a[i].scales = times_scale<Decoder>(kShortfall, chunk, lane, 2 * i) >> 23;
    }
  }

  NYBBLE_HOST_DEVICE static BlockScale scale(float amax, float /*global_scale*/) {
    return block_scale(kFormat, amax);
  }

  NYBBLE_HOST_DEVICE static uint32_t code(float x) { return encode_e4m3(x); }
};

// Calls `use` with the pairing whose activations are in `format`.
template <class Use>
auto with_pairing(Format format, const Use& use) {
  return format == Format::nvfp4 ? use(Nvfp4Pairing{}) : use(MxPairing{});
}

// The codes of a chunk's run of 16 columns, which lie at Pairing::run_place.
template <class Pairing>
NYBBLE_HOST_DEVICE Words<Pairing::kCodeBits / 2> encode_run(const float (&x)[kRunColumns],
                                                            float step) {
  constexpr int kBits = Pairing::kCodeBits;
  const float inverse = 1 / step;
  Words<kBits / 2> words{};
  for (int place = 0; place < kRunColumns; ++place) {
    const uint32_t code = Pairing::code(x[Pairing::column(place)] * inverse);
    words.at[place * kBits / 32] |= code << place * kBits % 32;
  }
  return words;
}

// A lane's registers in one instruction.
struct ScaledOperands {
  ScaledFragment a;
  uint32_t b[2];
  uint32_t b_scales;
};

// The block-scaled mma.sync in software, after the PTX manual, with all selectors 0: the element
// of the 16 x 8 product at a row and a column. `of(lane)` gives that lane's registers.
template <class Pairing, class Of>
NYBBLE_HOST_DEVICE float emulate_scaled_mma(int row, int column, const Of& of) {
  constexpr bool kBytes = Pairing::kCodeBits == 8;
  constexpr int kWordCodes = 32 / Pairing::kCodeBits;
  const uint32_t a_scales = of(row % 8 * 4 + row / 8).a.scales;
  const uint32_t b_scales = of(column * 4).b_scales;
  float sum = 0;
  for (int k = 0; k < 8 * kWordCodes; k += kWordCodes) {
    const bool second = k >= 4 * kWordCodes;
    const ScaledFragment a = of(row % 8 * 4 + k / kWordCodes % 4).a;
    const ScaledOperands b = of(column * 4 + k / kWordCodes % 4);
    const uint32_t upper_word = second ? a.codes[3] : a.codes[1];
    const uint32_t lower_word = second ? a.codes[2] : a.codes[0];
    const uint32_t a_word = row < 8 ? lower_word : upper_word;
    const uint32_t b_word = second ? b.b[1] : b.b[0];
    float dot = 0;
    for (int shift = 0; shift < 32; shift += Pairing::kCodeBits) {
      const uint32_t b_code = b_word >> shift;
      dot += decode_e2m1(a_word >> (kBytes ? shift + 2 : shift) & 15) *
             (kBytes ? decode_e4m3(b_code) : decode_e2m1(b_code & 15));
    }
    const auto scale = [&](uint32_t scales) {
      const auto byte = static_cast<uint8_t>(scales >> k / Pairing::kBlockColumns * 8);
      return kBytes ? decode_e8m0(byte) : decode_e4m3(byte);
    };
    sum += dot * scale(a_scales) * scale(b_scales);
  }
  return sum;
}

// Where cuBLASLt wants a scale: in tiles of 128 rows by 4 of a row's `blocks`.
constexpr int64_t swizzled_scale(int64_t row, int block, int blocks) {
  return (row / 128 * ceil_div(blocks, 4) + block / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 +
         block % 4;
}

}  // namespace nybble::cuda
