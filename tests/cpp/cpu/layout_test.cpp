#include "backends/cpu/layout.h"

#include <gtest/gtest.h>

#include <vector>

#include "nybble/error.h"
#include "runtime/layout.h"
#include "support/quantize_rows.h"
#include "support/test_weights.h"

namespace nybble::cpu {
namespace {

std::vector<Encoding> encodings() {
  std::vector<Encoding> all;
  for (int format = 0; format <= static_cast<int>(Format::int4); ++format) {
    all.push_back(encoding_of(static_cast<Format>(format)));
  }
  for (const Element element : {Element::int8, Element::int4}) {
    all.push_back({element, ScaleType::f32, 32, false});
    all.push_back({element, ScaleType::f32, 96, true});
  }
  return all;
}

std::vector<std::byte> pack(const Rows& rows, uint8_t filler) {
  std::vector<std::byte> panel(panel_layout().panel_bytes(rows.encoding, rows.columns),
                               std::byte{filler});
  panel_layout().pack(rows, panel.data());
  return panel;
}

TEST(PanelLayout, WritesEveryByteAndUnpacksExactly) {
  for (const Encoding& encoding : encodings()) {
    for (const int64_t columns : {1, 15, 16, 33, 128, 203}) {
      SCOPED_TRACE(to_string(encoding) + ", columns " + std::to_string(columns));
      const Rows rows = quantize_rows(test::random_tensor({kPanelRows, columns}, 1), encoding);
      const std::vector<std::byte> panel = pack(rows, 0);
      EXPECT_EQ(panel, pack(rows, 0xFF));

      std::vector<float> expected(kPanelRows * columns);
      for (int64_t row = 0; row < kPanelRows; ++row)
        decode_row(rows, row, &expected[row * columns]);
      std::vector<float> unpacked(expected.size());
      panel_layout().unpack(panel.data(), encoding, columns, unpacked.data());
      EXPECT_EQ(unpacked, expected);
    }
  }
}

TEST(PanelLayout, AddsOnlyRowScalesToTheStoredBytes) {
  constexpr int64_t kColumns = 1024;
  const auto bits_per_weight = [](Format format) {
    const int64_t bytes = panel_layout().panel_bytes(encoding_of(format), kColumns);
    return 8 * (static_cast<double>(bytes) / kPanelRows - sizeof(float)) / kColumns;
  };
  EXPECT_EQ(bits_per_weight(Format::nvfp4), 4.5);
  EXPECT_EQ(bits_per_weight(Format::mxfp4), 4.25);
  EXPECT_EQ(bits_per_weight(Format::int4), 4.25);
  EXPECT_EQ(bits_per_weight(Format::fp8), 8);
  EXPECT_EQ(bits_per_weight(Format::bf16), 16);
}

TEST(PanelLayout, RefusesGroupsThatSplitABlock) {
  EXPECT_THROW(panel_layout().panel_bytes({Element::int4, ScaleType::f32, 48}, 96), Error);
}

}  // namespace
}  // namespace nybble::cpu
