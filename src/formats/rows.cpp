#include "formats/rows.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "formats/block_codec.h"
#include "formats/vectorize.h"

namespace nybble {
namespace {

template <Element kElement>
void decode_codes(const uint8_t* codes, int64_t count, float* __restrict values) {
  constexpr int kBits = bits_per_code(kElement);
  if constexpr (kBits == 16) {
    for (int64_t i = 0; i < count; ++i) {
      uint16_t bits = 0;
      std::memcpy(&bits, codes + 2 * i, sizeof bits);
      values[i] = kElement == Element::bf16 ? decode_bf16(bits) : decode_f16(bits);
    }
  } else if constexpr (kBits == 8) {
    for (int64_t i = 0; i < count; ++i) values[i] = decode_element(kElement, codes[i]);
  } else {
    for (int64_t i = 0; i < count / 2; ++i) {
      values[2 * i] = decode_element(kElement, codes[i]);
      values[2 * i + 1] = decode_element(kElement, codes[i] >> 4);
    }
    if (count % 2 != 0) values[count - 1] = decode_element(kElement, codes[count / 2]);
  }
}

void decode_codes(Element element, const uint8_t* codes, int64_t count, float* values) {
  switch (element) {
    case Element::f32:
      std::memcpy(values, codes, count * sizeof(float));
      return;
    case Element::f16:
      return decode_codes<Element::f16>(codes, count, values);
    case Element::bf16:
      return decode_codes<Element::bf16>(codes, count, values);
    case Element::e4m3:
      return decode_codes<Element::e4m3>(codes, count, values);
    case Element::e2m1:
      return decode_codes<Element::e2m1>(codes, count, values);
    case Element::int8:
      return decode_codes<Element::int8>(codes, count, values);
    case Element::int4:
      return decode_codes<Element::int4>(codes, count, values);
  }
}

float group_scale(const Rows& rows, int64_t index) {
  if (rows.encoding.scale == ScaleType::f32) return rows.scales.as<float>()[index];
  const uint8_t byte = rows.scales.as<uint8_t>()[index];
  return rows.encoding.scale == ScaleType::e4m3 ? decode_e4m3(byte) : decode_e8m0(byte);
}

// Copies `count` rows' worth of `to`, from the given row and column of `from` on.
void copy_part(const Tensor& from, int64_t from_row, int64_t first_column, int64_t count,
               const Tensor& to, int64_t to_row) {
  if (to.data == nullptr) return;
  const int64_t size = size_of(to.dtype);
  const int64_t from_width = from.shape.size() > 1 ? from.shape[1] : 1;
  const int64_t to_width = to.shape.size() > 1 ? to.shape[1] : 1;
  std::memcpy(to.as<std::byte>() + to_row * to_width * size,
              from.as<std::byte>() + (from_row * from_width + first_column) * size,
              count * to_width * size);
}

// The largest of the words, counting only the bits of `mask`.
template <class Word>
NYBBLE_VECTORIZE Word largest_word(const Tensor& x, Word mask) {
  const auto* bytes = x.as<const std::byte>();
  const auto count = static_cast<size_t>(x.bytes()) / sizeof(Word);
  Word largest = 0;
  for (size_t i = 0; i < count; ++i) {
    Word word = 0;
    std::memcpy(&word, bytes + i * sizeof(Word), sizeof word);
    largest = std::max<Word>(largest, word & mask);
  }
  return largest;
}

bool is_finite(Element element, const Tensor& x) {
  switch (element) {
    case Element::f32:
      return largest_word<uint32_t>(x, 0x7FFFFFFF) < 0x7F800000;
    case Element::f16:
      return largest_word<uint16_t>(x, 0x7FFF) < 0x7C00;
    case Element::bf16:
      return largest_word<uint16_t>(x, 0x7FFF) < 0x7F80;
    case Element::e4m3:
      return largest_word<uint8_t>(x, 0x7F) < 0x7F;
    default:
      return true;
  }
}

}  // namespace

Rows Rows::empty(const Encoding& encoding, int64_t rows, int64_t columns) {
  Rows result{.encoding = encoding, .rows = rows, .columns = columns};
  result.codes = Tensor::empty(DType::u8, {rows, result.row_bytes()});
  if (encoding.scale != ScaleType::none) {
    const DType dtype = encoding.scale == ScaleType::f32 ? DType::f32 : DType::u8;
    result.scales = Tensor::empty(dtype, {rows, result.groups()});
  }
  if (encoding.zero_points) result.zero_points = Tensor::empty(DType::i8, {rows, result.groups()});
  result.row_scales = Tensor::empty(DType::f32, {rows});
  std::fill_n(result.row_scales.as<float>(), rows, 1.0F);
  return result;
}

Rows Rows::zeros(const Encoding& encoding, int64_t rows, int64_t columns) {
  Rows result = empty(encoding, rows, columns);
  for (Tensor* part : {&result.codes, &result.scales, &result.zero_points, &result.row_scales}) {
    if (part->data != nullptr) std::memset(part->data, 0, part->bytes());
  }
  return result;
}

NYBBLE_VECTORIZE void decode_row(const Rows& rows, int64_t row, float* values) {
  const Encoding& encoding = rows.encoding;
  decode_codes(encoding.element, rows.codes.as<uint8_t>() + row * rows.row_bytes(), rows.columns,
               values);
  const float row_scale = rows.row_scales.as<float>()[row];
  const int64_t groups = rows.groups();
  if (groups == 0 && row_scale != 1) {
    for (int64_t i = 0; i < rows.columns; ++i) values[i] *= row_scale;
  }
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t index = row * groups + group;
    const float step = group_scale(rows, index) * row_scale;
    const auto zero =
        static_cast<float>(encoding.zero_points ? rows.zero_points.as<int8_t>()[index] : 0);
    const int64_t end = std::min(rows.columns, (group + 1) * encoding.group);
    for (int64_t i = group * encoding.group; i < end; ++i) values[i] = (values[i] - zero) * step;
  }
}

void copy_rows(const Rows& from, int64_t from_row, int64_t count, Rows& to, int64_t to_row) {
  for (const auto part : {&Rows::codes, &Rows::scales, &Rows::zero_points, &Rows::row_scales}) {
    copy_part(from.*part, from_row, 0, count, to.*part, to_row);
  }
}

void copy_columns(const Rows& from, int64_t from_row, int64_t first_column, Rows& to,
                  int64_t to_row) {
  const int bits = bits_per_code(to.encoding.element);
  const int64_t first_group = first_column / std::max(to.encoding.group, 1);
  copy_part(from.codes, from_row, first_column * bits / 8, 1, to.codes, to_row);
  copy_part(from.scales, from_row, first_group, 1, to.scales, to_row);
  copy_part(from.zero_points, from_row, first_group, 1, to.zero_points, to_row);
  copy_part(from.row_scales, from_row, 0, 1, to.row_scales, to_row);
  if (to.columns * bits % 8 != 0) to.codes.as<uint8_t>()[(to_row + 1) * to.row_bytes() - 1] &= 0xF;
}

void check_codes(const Rows& rows, std::string_view name) {
  require(is_finite(rows.encoding.element, rows.codes),
          "{}: expected finite values, found NaN or infinity", name);
}

void check_scales(const Rows& rows, std::string_view name) {
  const ScaleType type = rows.encoding.scale;
  require(is_finite(Element::f32, rows.row_scales) &&
              (type != ScaleType::f32 || is_finite(Element::f32, rows.scales)),
          "{}: expected finite scales, found NaN or infinity", name);
  if (type != ScaleType::e4m3 && type != ScaleType::e8m0) return;
  const uint8_t largest = largest_word<uint8_t>(rows.scales, 0xFF);
  require(largest < (type == ScaleType::e4m3 ? 0x7F : 0xFF),
          "{}: expected finite, positive scales, found the {} byte {:#04x}", name,
          (largest & 0x7F) == 0x7F ? "NaN" : "negative", largest);
}

}  // namespace nybble
