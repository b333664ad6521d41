#pragma once

// The CPU's one weight layout. A panel holds 32 rows, interleaved so that a vector's lane is an
// output, in the order in which the main loop reads them:
//
//   for each scale group   scales [32], then any zero points [32]
//     for each block of 32 columns   codes [units][32 rows]
//   row scales [32]
//
// A unit is a 32-bit word of codes, except that e4m3 and f16, which the hardware widens, go singly.
// Integer codes have their sign bit flipped, which makes them unsigned. In a word of 4-bit codes,
// the low nibbles are its first four columns and the high nibbles its last four. NVFP4's two
// groups in a block put both their scales before it.

#include <cstddef>
#include <cstdint>

#include "formats/encoding.h"

namespace nybble {
class Layout;
}

namespace nybble::cpu {

constexpr int64_t kPanelRows = 32;
constexpr int64_t kGateRows = kPanelRows / 2;  // A gated panel has these, then as many up rows.
constexpr int64_t kBlockColumns = 32;

constexpr bool is_integer(Element element) {
  return element == Element::int8 || element == Element::int4;
}

// Doubled, E2M1's values are integers too.
constexpr bool has_integer_dot(Element element) {
  return is_integer(element) || element == Element::e2m1;
}

// The other elements whose values a bf16 holds exactly.
constexpr bool has_bf16_dot(Element element) {
  return element == Element::bf16 || element == Element::e4m3;
}

constexpr int64_t unit_bytes(Element element) {
  return element == Element::e4m3 || element == Element::f16 ? bits_per_code(element) / 8 : 4;
}

constexpr int64_t block_bytes(Element element) {
  return kPanelRows * kBlockColumns * bits_per_code(element) / 8;
}

// Calls function.template operator()<element>().
template <class Function>
void with_element(Element element, const Function& function) {
  const auto try_each = [&]<Element... kElements>() {
    ((element == kElements ? function.template operator()<kElements>() : void()), ...);
  };
  using enum Element;
  try_each.template operator()<f32, f16, bf16, e4m3, e2m1, int8, int4>();
}

// Where things lie in a panel. A span is a header and the blocks that it serves.
struct PanelShape {
  Encoding encoding;
  int64_t columns = 0;
  int64_t blocks = 0;
  int64_t span_blocks = 0;
  int64_t span_groups = 0;         // Sets of scales in a header.
  int64_t zero_points_offset = 0;  // Within a header.
  int64_t header_bytes = 0;
  int64_t row_scales_offset = 0;
  int64_t bytes = 0;

  PanelShape() = default;
  PanelShape(const Encoding& encoding, int64_t columns);

  int64_t header_offset(int64_t block) const {
    return block / span_blocks * (header_bytes + span_blocks * block_bytes(encoding.element));
  }
  int64_t codes_offset(int64_t block) const {
    return (block / span_blocks + 1) * header_bytes + block * block_bytes(encoding.element);
  }
};

const Layout& panel_layout();

// Writes the `shape.columns` values of one row of a panel.
void unpack_row(const PanelShape& shape, const std::byte* panel, int64_t row, float* values);

}  // namespace nybble::cpu
