#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "core/error.h"
#include "formats/block_codec.h"
#include "formats/memory_source.h"

namespace nybble {

// Quantizes one group with an f32 scale. With a zero point, the codes span the group's range.
inline void encode_group(std::span<const float> values, int64_t row, int64_t group, Rows& to) {
  const Encoding& encoding = to.encoding;
  const int bits = bits_per_code(encoding.element);
  const auto limit = static_cast<float>(1 << (bits - 1));
  const float low = std::min(std::ranges::min(values), 0.0F);
  const float high = std::max(std::ranges::max(values), 0.0F);
  const bool is_integer = encoding.element != Element::e4m3;
  const float step = positive_or_one(
      encoding.zero_points ? (high - low) / (2 * limit - 1)
                           : std::max(high, -low) / (is_integer ? limit - 0.5F : kE4M3Max));
  const float zero = encoding.zero_points ? std::rint(-limit - low / step) : 0;
  to.scales.as<float>()[row * to.groups() + group] = step;
  if (encoding.zero_points) {
    to.zero_points.as<int8_t>()[row * to.groups() + group] = static_cast<int8_t>(zero);
  }
  uint8_t* codes = to.codes.as<uint8_t>() + row * to.row_bytes();
  int64_t bit = group * encoding.group * bits;
  for (const float x : values) {
    const uint8_t code = is_integer ? encode_integer(x / step + zero, bits) : encode_e4m3(x / step);
    codes[bit / 8] |= code << bit % 8;
    bit += bits;
  }
}

inline Rows quantize_groups(const Rows& from, const Encoding& encoding) {
  Rows to = Rows::empty(encoding, from.rows, from.columns);
  std::fill_n(to.codes.as<uint8_t>(), to.codes.count(), 0);
  std::vector<float> values(from.columns);
  for (int64_t row = 0; row < from.rows; ++row) {
    decode_row(from, row, values.data());
    for (int64_t group = 0; group < to.groups(); ++group) {
      const auto rest = std::span(values).subspan(group * encoding.group);
      encode_group(rest.first(std::min<size_t>(encoding.group, rest.size())), row, group, to);
    }
  }
  return to;
}

// Quantizes or converts a whole matrix of floats. Takes every encoding, also those that only other
// tools write: any group size, with or without zero points.
inline Rows quantize_rows(const Tensor& matrix, const Encoding& encoding) {
  const auto source = std::make_shared<MemorySource>();
  Weight weight = source->add("the matrix", matrix);
  const int64_t rows = weight.matrices * weight.rows;
  const WeightReader reader(source);
  // Downwards, so that plain e4m3 gets a scale for each row.
  for (int i = kFormatCount - 1; i >= 0; --i) {
    if (encoding_of(static_cast<Format>(i)) != encoding) continue;
    weight.format = static_cast<Format>(i);
    weight.encoding = encoding;
    return reader.read(weight, 0, rows);
  }
  require(encoding.scale == ScaleType::f32 && encoding.group > 0, "cannot quantize to {}",
          to_string(encoding));
  return quantize_groups(reader.read(weight, 0, rows), encoding);
}

}  // namespace nybble
