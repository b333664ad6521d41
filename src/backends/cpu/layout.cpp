#include "backends/cpu/layout.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "formats/block_codec.h"
#include "runtime/layout.h"

namespace nybble::cpu {
namespace {

template <class T>
T load(const std::byte* array, int64_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(std::byte* array, int64_t index, T value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

// Swaps the bits under `mask` with those `shift` places higher.
constexpr uint32_t swap_bits(uint32_t word, uint32_t mask, int shift) {
  const uint32_t difference = (word ^ word >> shift) & mask;
  return word ^ difference ^ difference << shift;
}

constexpr uint32_t pack_unit(Element element, uint32_t unit) {
  if (element == Element::int8) return unit ^ 0x80808080;
  if (bits_per_code(element) != 4) return unit;
  const uint32_t zipped = swap_bits(swap_bits(unit, 0x0000FF00, 8), 0x00F000F0, 4);
  return element == Element::int4 ? zipped ^ 0x88888888 : zipped;
}
static_assert(pack_unit(Element::e2m1, 0x76543210) == 0x73625140);

template <Element kElement>
using Unit = std::conditional_t<unit_bytes(kElement) == 4, uint32_t,
                                std::conditional_t<unit_bytes(kElement) == 2, uint16_t, uint8_t>>;

template <Element kElement>
void pack_codes(const Rows& rows, const PanelShape& shape, std::byte* panel) {
  constexpr int64_t kRunBytes = block_bytes(kElement) / kPanelRows;
  constexpr int64_t kRunUnits = kRunBytes / unit_bytes(kElement);
  const int64_t row_bytes = rows.row_bytes();
  for (int64_t block = 0; block < shape.blocks; ++block) {
    std::byte* codes = panel + shape.codes_offset(block);
    const int64_t left_bytes = row_bytes - block * kRunBytes;
    std::array<std::byte, kRunBytes> padded{};
    for (int64_t row = 0; row < kPanelRows; ++row) {
      const std::byte* run = rows.codes.as<std::byte>() + row * row_bytes + block * kRunBytes;
      if (left_bytes < kRunBytes) {
        std::copy_n(run, left_bytes, padded.begin());
        run = padded.data();
      }
#pragma GCC unroll 8
      for (int64_t unit = 0; unit < kRunUnits; ++unit) {
        store<Unit<kElement>>(codes, unit * kPanelRows + row,
                              pack_unit(kElement, load<Unit<kElement>>(run, unit)));
      }
    }
  }
}

// Copies column `group` of a [kPanelRows, groups] array; past its last, zeros.
template <class T>
void pack_group(const Tensor& array, int64_t groups, int64_t group, std::byte* to) {
  for (int64_t row = 0; row < kPanelRows; ++row) {
    store(to, row, group < groups ? load<T>(array.as<std::byte>(), row * groups + group) : T{0});
  }
}

void pack_headers(const Rows& rows, const PanelShape& shape, std::byte* panel) {
  const int64_t groups = rows.groups();
  for (int64_t block = 0, group = 0; block < shape.blocks; block += shape.span_blocks) {
    std::byte* header = panel + shape.header_offset(block);
    for (int64_t i = 0; i < shape.span_groups; ++i, ++group) {
      if (rows.encoding.scale == ScaleType::f32) {
        pack_group<float>(rows.scales, groups, group, header);
      } else {
        pack_group<uint8_t>(rows.scales, groups, group, header + i * kPanelRows);
      }
      if (rows.encoding.zero_points) {
        pack_group<int8_t>(rows.zero_points, groups, group, header + shape.zero_points_offset);
      }
    }
  }
}

// `column` counts within the block.
template <Element kElement>
float unpack_code(const std::byte* codes, int64_t row, int64_t column) {
  constexpr int kUnitColumns = unit_bytes(kElement) * 8 / bits_per_code(kElement);
  const auto unit = load<Unit<kElement>>(codes, column / kUnitColumns * kPanelRows + row);
  if (kElement == Element::f32) return float_from_bits(unit);
  if (kElement == Element::f16) return decode_f16(unit);
  const int64_t place = column % kUnitColumns;
  if (kElement == Element::bf16) return decode_bf16(unit >> 16 * place);
  const uint32_t sign_bit = is_integer(kElement) ? 1U << (bits_per_code(kElement) - 1) : 0;
  return decode_element(kElement, (unit >> (place % 4 * 8 + place / 4 * 4)) ^ sign_bit);
}

float unpack_scale(ScaleType type, const std::byte* header, int64_t index) {
  if (type == ScaleType::none) return 1;
  if (type == ScaleType::f32) return load<float>(header, index);
  const auto code = load<uint8_t>(header, index);
  return type == ScaleType::e4m3 ? decode_e4m3(code) : decode_e8m0(code);
}

template <Element kElement>
void unpack_row_of(const PanelShape& shape, const std::byte* panel, int64_t row, float* values) {
  const auto row_scale = load<float>(panel + shape.row_scales_offset, row);
  const int64_t run_columns = shape.span_groups == 2 ? kBlockColumns / 2 : kBlockColumns;
  for (int64_t first = 0; first < shape.columns; first += run_columns) {
    const std::byte* header = panel + shape.header_offset(first / kBlockColumns);
    const std::byte* codes = panel + shape.codes_offset(first / kBlockColumns);
    const int64_t group = first % kBlockColumns / run_columns;
    const float scale = unpack_scale(shape.encoding.scale, header, group * kPanelRows + row);
    const float zero =
        shape.encoding.zero_points ? load<int8_t>(header + shape.zero_points_offset, row) : 0;
    for (int64_t column = first; column < std::min(first + run_columns, shape.columns); ++column) {
      const float code = unpack_code<kElement>(codes, row, column % kBlockColumns);
      values[column] = (code - zero) * (scale * row_scale);
    }
  }
}

class PanelLayout final : public Layout {
 public:
  std::string_view name() const override { return "cpu.panels"; }
  int64_t panel_rows() const override { return kPanelRows; }
  int64_t interleave_rows() const override { return kGateRows; }
  int64_t panel_bytes(const Encoding& encoding, int64_t columns) const override {
    return PanelShape(encoding, columns).bytes;
  }

  void pack(const Rows& rows, std::byte* panel) const override {
    const PanelShape shape(rows.encoding, rows.columns);
    with_element(rows.encoding.element,
                 [&]<Element kElement>() { pack_codes<kElement>(rows, shape, panel); });
    pack_headers(rows, shape, panel);
    std::memcpy(panel + shape.row_scales_offset, rows.row_scales.data, kPanelRows * sizeof(float));
  }

  void unpack(const std::byte* panel, const Encoding& encoding, int64_t columns,
              float* values) const override {
    const PanelShape shape(encoding, columns);
    for (int64_t row = 0; row < kPanelRows; ++row) {
      unpack_row(shape, panel, row, values + row * columns);
    }
  }
};

}  // namespace

PanelShape::PanelShape(const Encoding& encoding, int64_t columns)
    : encoding(encoding), columns(columns), blocks(ceil_div(columns, kBlockColumns)) {
  const bool is_nvfp4 = encoding == Encoding{Element::e2m1, ScaleType::e4m3, kBlockColumns / 2};
  if (!is_nvfp4 && encoding.group % kBlockColumns != 0) {
    fail("{}: expected a group that is a multiple of {} columns, found {}", to_string(encoding),
         kBlockColumns, encoding.group);
  }
  if (encoding.element == Element::e2m1 && !is_nvfp4 && encoding != encoding_of(Format::mxfp4)) {
    fail("{}: expected the scales of nvfp4 or mxfp4", to_string(encoding));
  }
  span_blocks = std::max<int64_t>(encoding.group == 0 ? blocks : encoding.group / kBlockColumns, 1);
  span_groups = encoding.group == 0 ? 0 : (is_nvfp4 ? 2 : 1);
  zero_points_offset = span_groups * kPanelRows * (encoding.scale == ScaleType::f32 ? 4 : 1);
  header_bytes = zero_points_offset + (encoding.zero_points ? kPanelRows : 0);
  row_scales_offset =
      ceil_div(blocks, span_blocks) * header_bytes + blocks * block_bytes(encoding.element);
  bytes = row_scales_offset + kPanelRows * int64_t{sizeof(float)};
}

const Layout& panel_layout() {
  static const PanelLayout layout;
  return layout;
}

void unpack_row(const PanelShape& shape, const std::byte* panel, int64_t row, float* values) {
  with_element(shape.encoding.element,
               [&]<Element kElement>() { unpack_row_of<kElement>(shape, panel, row, values); });
}

}  // namespace nybble::cpu
