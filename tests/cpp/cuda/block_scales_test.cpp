// The operands of Blackwell's products, through the instruction's software twin.

#include "backends/cuda/matmul/block_scales.h"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <vector>

#include "backends/cuda/matmul/layout.h"
#include "support/test_weights.h"

namespace nybble::cuda {
namespace {

using test::floats;

constexpr int kTokens = 8;

// A token's chunk, as the encoding kernel leaves it.
struct Record {
  std::array<uint32_t, 16> codes{};
  uint32_t scales = 0;
};

// Rounds `x` in place, and encodes it once it has been through bf16.
template <class Pairing>
Record round_and_encode(std::span<float> x, float amax) {
  Record record;
  for (int first = 0; first < kChunkSlots; first += Pairing::kBlockColumns) {
    const std::span block = x.subspan(first, Pairing::kBlockColumns);
    fake_quantize_block(Pairing::kFormat, block.data(), std::ssize(block), amax);
    float largest = 0;
    for (const float value : block)
      largest = std::max(largest, std::abs(round_to(DType::bf16, value)));
    const BlockScale scale = Pairing::scale(largest, nvfp4_global_scale(amax));
    for (int run = first / kRunColumns; run * kRunColumns < first + Pairing::kBlockColumns; ++run) {
      float values[kRunColumns];
      for (int i = 0; i < kRunColumns; ++i)
        values[i] = round_to(DType::bf16, x[run * kRunColumns + i]);
      const auto codes = encode_run<Pairing>(values, scale.step);
      const int place = Pairing::run_place(run);
      std::memcpy(&record.codes.at(place * std::size(codes.at)), &codes, sizeof codes);
      record.scales |= uint32_t{scale.byte} << place * kRunColumns / Pairing::kBlockColumns * 8;
    }
  }
  return record;
}

template <class Pairing>
void expect_exact_products(Format format, float x_size) {
  constexpr float kAmax = 4;
  test::TestWeights source;
  Rows rows = source.read(source.add_matrix("w", kPanelRows, kChunkSlots, format).slices[0].matrix,
                          0, kPanelRows);
  // Every scale that E4M3 has, zero and the subnormals included, over the two sizes of x.
  for (int i = 0; format == Format::nvfp4 && i < 64; ++i) {
    rows.scales.as<uint8_t>()[i] = std::min(126, 2 * i + (x_size < 1 ? 1 : 0));
  }
  const Layout& layout = fragment_layout(Mma::bf16);
  std::vector<std::byte> panel(layout.panel_bytes(rows.encoding, kChunkSlots));
  layout.pack(rows, panel.data());
  std::array<float, size_t{kPanelRows} * kChunkSlots> weights{};
  layout.unpack(panel.data(), rows.encoding, kChunkSlots, weights.data());
  std::array<float, kPanelRows> factors{};
  const PackedShape shape(rows.encoding, Mma::bf16, kPanelRows, kChunkSlots);
  std::memcpy(factors.data(), &panel[shape.factors_offset()], sizeof factors);

  const Tensor x = test::random_tensor({kTokens, kChunkSlots}, 1);
  for (float& value : floats(x)) value *= x_size;
  std::array<Record, kTokens> records;
  for (size_t token = 0; token < kTokens; ++token) {
    records.at(token) = round_and_encode<Pairing>(floats(x).subspan(token * kChunkSlots), kAmax);
  }
  const float gain = Pairing::kGain * (format == Format::nvfp4 ? nvfp4_global_scale(kAmax) : 1);

  for (int i = 0; i < kPanelRows * kTokens; ++i) {
    const int row = i / kTokens;
    const int token = i % kTokens;
    float sum = 0;
    for (int step = 0; step < Pairing::kInstructions; ++step) {
      sum += emulate_scaled_mma<Pairing>(row, token, [&](int lane) {
        ScaledFragment a[Pairing::kInstructions];
        Pairing::weights(panel.data(), lane, a);
        const Record& own = records.at(lane / 4);
        const int word = 8 * step + lane % 4;
        return ScaledOperands{
            a[step], {own.codes.at(word), own.codes.at(word + 4)}, own.scales >> 8 * step};
      });
    }
    double expected = 0;
    double size = 0;
    for (int k = 0; k < kChunkSlots; ++k) {
      const double term =
          double{weights.at(row * kChunkSlots + k)} * floats(x)[token * kChunkSlots + k];
      expected += term;
      size += std::abs(term);
    }
    ASSERT_NEAR(sum * factors.at(row) * gain, expected, 1e-6 * size) << row << ", " << token;
  }
}

TEST(BlockScales, GiveExactProductsOfNvfp4) {
  for (const float x_size : {1.0F, 1e-5F, 2e-5F})
    expect_exact_products<Nvfp4Pairing>(Format::nvfp4, x_size);
}

TEST(BlockScales, GiveExactProductsOfMxfp4AndMxfp8) {
  for (const float x_size : {1.0F, 1e-20F}) expect_exact_products<MxPairing>(Format::mxfp4, x_size);
}

}  // namespace
}  // namespace nybble::cuda
