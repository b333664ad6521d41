#include "backends/cuda/matmul/layout.h"

#include <array>
#include <cstring>
#include <vector>

#include "backends/cuda/matmul/decoder.h"
#include "formats/block_codec.h"

namespace nybble::cuda {
namespace {

constexpr int kLanes = 32;

// Copies a row's codes, with floats of any width as bf16.
void copy_codes(const Rows& rows, int row, uint8_t* to) {
  const auto* from = rows.codes.as<uint8_t>() + row * rows.row_bytes();
  const Element element = rows.encoding.element;
  if (element != Element::f32 && element != Element::f16) {
    std::memcpy(to, from, rows.row_bytes());
    return;
  }
  for (int64_t column = 0; column < rows.columns; ++column) {
    float wide = 0;
    uint16_t narrow = 0;
    if (element == Element::f32) {
      std::memcpy(&wide, from + 4 * column, 4);
    } else {
      std::memcpy(&narrow, from + 2 * column, 2);
      wide = decode_f16(narrow);
    }
    narrow = encode_bf16(wide);
    std::memcpy(to + 2 * column, &narrow, 2);
  }
}

// `codes` points at the chunk's first column in the first of 16 rows.
template <class Decoder>
void pack_codes(const uint8_t* codes, int64_t row_bytes, std::byte* chunk) {
  constexpr int kPairBytes = Decoder::Codes::kBits / 4;
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
    for (int step = 0; step < kChunkSteps; ++step) {
      Fragment pairs = {};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const auto* row = codes + fragment_row(lane, i) * row_bytes;
        uint32_t pair = 0;
        std::memcpy(&pair, row + fragment_slot(lane, step, i) / 2 * kPairBytes, kPairBytes);
        pairs[i] = pair;
      }
      uint32_t words[Decoder::kStepWords];
      Decoder::Codes::merge(pairs, words);
      std::memcpy(chunk + Decoder::word_offset(lane, step * Decoder::kStepWords), words,
                  sizeof words);
    }
  }
}

template <class Decoder>
void pack_panel(const Decoder& decoder, const Rows& rows, std::byte* panel) {
  const PackedShape shape(rows.encoding, Decoder::kMma, kPanelRows, rows.columns);
  constexpr int64_t kChunkRowBytes = Decoder::kCodeBytes / kPanelRows;
  const int64_t row_bytes = shape.chunks * kChunkRowBytes;
  std::vector<uint8_t> codes(kPanelRows * row_bytes);
  std::memset(panel, 0, shape.panel_bytes);
  for (int row = 0; row < kPanelRows; ++row) {
    uint8_t* row_codes = codes.data() + row * row_bytes;
    copy_codes(rows, row, row_codes);
    const RowToPack job{rows,        row, row_codes, panel + Decoder::kCodeBytes, shape.chunk_bytes,
                        shape.chunks};
    const float factor = decoder.scales.pack_row(job) * rows.row_scales.as<float>()[row];
    std::memcpy(panel + shape.factors_offset() + 4 * row, &factor, 4);
  }
  for (int64_t chunk = 0; chunk < shape.chunks; ++chunk) {
    pack_codes<Decoder>(codes.data() + chunk * kChunkRowBytes, row_bytes,
                        panel + chunk * shape.chunk_bytes);
  }
}

float word_element(Mma mma, uint32_t word, int index) {
  if (mma == Mma::bf16) return pair_half(word, index);
  return decode_element(mma == Mma::int8 ? Element::int8 : Element::e4m3, word >> 8 * index);
}

// Runs the kernels' own decoder, lane by lane.
template <class Decoder>
void unpack_panel(const Decoder& decoder, const std::byte* panel, const PackedShape& shape,
                  int64_t columns, float* values) {
  float factors[kPanelRows];
  std::memcpy(factors, panel + shape.factors_offset(), sizeof factors);
  for (int64_t chunk = 0; chunk < shape.chunks; ++chunk) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto loaded = decoder.load(panel + chunk * shape.chunk_bytes, lane);
      for (int step = 0; step < kChunkSteps; ++step) {
        Fragment a;
        decoder.decode(loaded, step, a);
        constexpr int kWordColumns = 2 * slot_columns(Decoder::kMma);
        for (int i = 0; i < 4; ++i) {
          const int row = fragment_row(lane, i);
          float factor = factors[row];
          if constexpr (Decoder::kScalesSums) factor *= loaded.scales.of[i % 2];
          const int64_t first =
              (chunk * kChunkSlots + fragment_slot(lane, step, i)) * kWordColumns / 2;
          for (int j = 0; j < kWordColumns && first + j < columns; ++j) {
            values[row * columns + first + j] = word_element(Decoder::kMma, a[i], j) * factor;
          }
        }
      }
    }
  }
}

class FragmentLayout final : public Layout {
 public:
  FragmentLayout(Mma mma, std::string_view name) : mma_(mma), name_(name) {}

  std::string_view name() const override { return name_; }
  int64_t panel_rows() const override { return kPanelRows; }
  int64_t interleave_rows() const override { return kPanelRows / 2; }

  int64_t panel_bytes(const Encoding& encoding, int64_t columns) const override {
    return PackedShape(encoding, mma_, kPanelRows, columns).panel_bytes;
  }

  void pack(const Rows& rows, std::byte* panel) const override {
    with_decoder(rows.encoding, mma_, [&](auto decoder) { pack_panel(decoder, rows, panel); });
  }

  void unpack(const std::byte* panel, const Encoding& encoding, int64_t columns,
              float* values) const override {
    const PackedShape shape(encoding, mma_, kPanelRows, columns);
    with_decoder(encoding, mma_,
                 [&](auto decoder) { unpack_panel(decoder, panel, shape, columns, values); });
  }

 private:
  Mma mma_;
  std::string_view name_;
};

}  // namespace

const Layout& fragment_layout(Mma mma) {
  static const std::array layouts{FragmentLayout(Mma::bf16, "cuda.bf16"),
                                  FragmentLayout(Mma::e4m3, "cuda.e4m3"),
                                  FragmentLayout(Mma::int8, "cuda.int8")};
  return layouts.at(static_cast<size_t>(mma));
}

}  // namespace nybble::cuda
