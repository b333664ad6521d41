#pragma once

// The packed layout that every matrix kernel reads, and its decoder for each encoding.
//
// A panel is 16 rows: its chunks of 64 slots, then one f32 factor per row. A chunk is the codes,
// in runs of 16 bytes per lane, then their group scales. Lane 4g + t holds what mma.sync and wgmma
// both expect of it, for each of the chunk's four steps: rows g and g + 8, slots 2t, 2t + 1,
// 2t + 8 and 2t + 9. Columns keep their order, so activations need no rearranging.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/matmul/codes.h"
#include "backends/cuda/matmul/scales.h"
#include "formats/encoding.h"

namespace nybble::cuda {

constexpr int kPanelRows = 16;
constexpr int kChunkSlots = 64;
constexpr int kChunkInputBytes = 2 * kChunkSlots;  // Of one token's activations.
constexpr int kChunkSteps = 4;

template <class CodesType, template <class> class Scales>
struct Decoder {
  using Codes = CodesType;
  static constexpr Mma kMma = Codes::kMma;
  static constexpr int kCodeBytes = kPanelRows * kChunkSlots * Codes::kBits / 8;
  static constexpr int kStepWords = Codes::kBits / 4;
  static constexpr bool kFourBits = Codes::kBits == 4 * slot_columns(kMma);
  static constexpr bool kScalesSums = std::is_same_v<Scales<Codes>, SumScales<Codes>>;

  Scales<Codes> scales;

  // A lane's share of one chunk.
  struct Loaded {
    uint32_t words[kChunkSteps * kStepWords];
    typename Scales<Codes>::Loaded scales;
  };

  constexpr int chunk_bytes() const { return kCodeBytes + scales.bytes(); }

  static constexpr int word_offset(int lane, int word) {
    return word / 4 * 512 + lane * 16 + word % 4 * 4;
  }

  NYBBLE_HOST_DEVICE Loaded load(const std::byte* chunk, int lane) const {
    Loaded loaded{};
    for (int word = 0; word < kChunkSteps * kStepWords; word += 4) {
      load_words<4>(chunk + word_offset(lane, word), loaded.words + word);
    }
    loaded.scales = scales.load(chunk + kCodeBytes, lane / 4);
    return loaded;
  }

  // The weights of one step, short of their rows' factors and of any scales left to the sums.
  NYBBLE_HOST_DEVICE void decode(const Loaded& loaded, int step, Fragment& a) const {
    Codes::expand(loaded.words + step * kStepWords, a);
    scales.apply(a, loaded.scales, step);
  }
};

// Where pair `i` of a lane's fragment lies in the chunk.
constexpr int fragment_row(int lane, int i) { return lane / 4 + i % 2 * 8; }
constexpr int fragment_slot(int lane, int step, int i) {
  return 16 * step + 2 * (lane % 4) + i / 2 * 8;
}

// The 8-bit type that holds every weight of `encoding`, or bf16 if there is none.
constexpr Mma narrowest_mma(const Encoding& encoding) {
  const bool plain = encoding.scale == ScaleType::none;
  if (encoding.element == Element::int8 && plain) return Mma::int8;
  const bool whole_chunks =
      encoding.scale == ScaleType::f32 && encoding.group % (2 * kChunkSlots) == 0;
  if (encoding.element == Element::e4m3 && (plain || whole_chunks)) return Mma::e4m3;
  const bool mxfp4 = encoding.element == Element::e2m1 && encoding.scale == ScaleType::e8m0;
  return mxfp4 ? Mma::e4m3 : Mma::bf16;
}

// Calls `use` with the decoder from `encoding` to `mma`, which is bf16 or its narrowest_mma. f16
// and f32 weights are rounded to bf16 when they are packed.
template <class Use>
auto with_decoder(const Encoding& encoding, Mma mma, const Use& use) {
  if (mma == Mma::int8) return use(Decoder<NativeCodes<Mma::int8>, NoScales>{});
  if (mma == Mma::e4m3) {
    if (encoding.element == Element::e2m1) return use(Decoder<E2M1Selectors, E8M0Tables>{});
    if (encoding.scale != ScaleType::none) return use(Decoder<NativeCodes<Mma::e4m3>, SumScales>{});
    return use(Decoder<NativeCodes<Mma::e4m3>, NoScales>{});
  }
  const int halves = encoding.group % kChunkSlots == 0 ? 1 : 2;
  const bool grouped = encoding.scale != ScaleType::none;
  const bool mx = encoding.scale == ScaleType::e8m0;
  switch (encoding.element) {
    case Element::e2m1:
      if (mx) return use(Decoder<E2M1Codes, E8M0Scales>{});
      return use(Decoder<E2M1Codes, E4M3Scales>{});
    case Element::e4m3:
      if (mx) return use(Decoder<E4M3Codes, E8M0Scales>{});
      if (grouped) return use(Decoder<E4M3Codes, FloatScales>{{halves}});
      return use(Decoder<E4M3Codes, NoScales>{});
    case Element::int8:
      if (grouped) return use(Decoder<Int8Codes, FloatScales>{{halves, encoding.zero_points}});
      return use(Decoder<Int8Codes, NoScales>{});
    case Element::int4:
      return use(Decoder<Int4Codes, FloatScales>{{halves, encoding.zero_points}});
    default:
      return use(Decoder<NativeCodes<Mma::bf16>, NoScales>{});
  }
}

// The sizes of a packed stack of matrices.
struct PackedShape {
  Encoding encoding;
  Mma mma = Mma::bf16;
  int chunk_bytes = 0;
  int chunks = 0;  // Per panel.
  int panel_bytes = 0;
  int panels = 0;  // Per matrix.

  PackedShape() = default;
  PackedShape(const Encoding& encoding, Mma mma, int64_t rows, int64_t columns)
      : encoding(encoding),
        mma(mma),
        chunk_bytes(
            with_decoder(encoding, mma, [](auto decoder) { return decoder.chunk_bytes(); })),
        chunks(static_cast<int>(ceil_div(columns, kChunkSlots * slot_columns(mma)))),
        // Panels start on cache lines.
        panel_bytes(round_up(factors_offset() + kPanelRows * 4, 128)),
        panels(static_cast<int>(ceil_div(rows, kPanelRows))) {}

  constexpr int factors_offset() const { return chunks * chunk_bytes; }
};

}  // namespace nybble::cuda
