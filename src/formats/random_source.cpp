#include "formats/random_source.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "formats/scalars.h"
#include "formats/vectorize.h"

namespace nybble {
namespace {

constexpr float kBiasDeviation = 0.02F;

// SplitMix64's finalizer.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Shapes 32 random bits into codes: (bits & mask) + offset.
struct Pattern {
  uint32_t mask = 0xFFFFFFFF;
  uint32_t offset = 0;
  uint32_t signs = 0;   // The sign bits of integers, whose lowest value becomes 0 for a zero mean.
  float deviation = 1;  // Of the values that the codes stand for.
};

// A counter-based generator in 32-bit arithmetic, so that it vectorises.
uint32_t random_word(uint64_t key, uint32_t index, const Pattern& pattern) {
  uint32_t x = (static_cast<uint32_t>(key) + index) * 0x9E3779B1;
  x = (x ^ x >> 16 ^ static_cast<uint32_t>(key >> 32)) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  x ^= x >> 16;
  const uint32_t magnitudes = x & ~pattern.signs;
  x = magnitudes | (x & pattern.signs & (magnitudes + ~pattern.signs));
  return (x & pattern.mask) + pattern.offset;
}

NYBBLE_VECTORIZE void fill(uint64_t key, Pattern pattern, int64_t bytes, std::byte* to) {
  const int64_t words = bytes / 4;
  for (int64_t i = 0; i < words; ++i) {
    const uint32_t word = random_word(key, static_cast<uint32_t>(i), pattern);
    std::memcpy(to + 4 * i, &word, 4);
  }
  const uint32_t tail = random_word(key, static_cast<uint32_t>(words), pattern);
  std::memcpy(to + 4 * words, &tail, bytes % 4);
}

void fill_row(uint64_t key, const Pattern& pattern, const Tensor& part, int64_t row) {
  if (part.data == nullptr) return;
  const int64_t bytes = part.shape[1] * size_of(part.dtype);
  fill(key, pattern, bytes, part.as<std::byte>() + row * bytes);
}

// Floats get a random sign and four octaves of magnitude, placed to give `deviation`.
Pattern code_pattern(Element element, float deviation) {
  constexpr float kFourOctaves = 7.04F;  // The root mean square, if they start at 1.
  const float lowest = deviation / kFourOctaves;
  switch (element) {
    case Element::f32:
      return {.mask = 0x81FFFFFF, .offset = bits_of(lowest), .deviation = deviation};
    case Element::f16:
      return {.mask = 0x8FFF8FFF, .offset = encode_f16(lowest) * 0x10001U, .deviation = deviation};
    case Element::bf16:
      return {.mask = 0x81FF81FF, .offset = encode_bf16(lowest) * 0x10001U, .deviation = deviation};
    case Element::e4m3:
      return {.mask = 0x9F9F9F9F, .offset = 0x50505050, .deviation = 54.1F};
    case Element::e2m1:
      return {.deviation = 2.926F};
    case Element::int8:
      return {.signs = 0x80808080, .deviation = 73.5F};
    default:
      return {.signs = 0x88888888, .deviation = 4.18F};
  }
}

// Scales span an octave: near `step`, except NVFP4's, which lie high in their range as real ones
// do.
Pattern scale_pattern(ScaleType type, float step) {
  switch (type) {
    case ScaleType::e4m3:
      return {.mask = 0x07070707, .offset = 0x70707070, .deviation = 187.6F};
    case ScaleType::e8m0: {
      const uint32_t exponent = bits_of(step) >> 23;
      return {.mask = 0x01010101,
              .offset = exponent * 0x01010101,
              .deviation = 1.581F * decode_e8m0(exponent)};
    }
    case ScaleType::f32:
      return {.mask = 0x007FFFFF, .offset = bits_of(step / 1.528F), .deviation = step};
    default:
      return {};
  }
}

}  // namespace

RandomSource::RandomSource(std::function<Storage(const MatrixRef&)> storage, uint64_t seed)
    : storage_(std::move(storage)), seed_(seed) {}

Rows RandomSource::read(const MatrixRef& matrix, int64_t first_row, int64_t count) const {
  Rows rows = Rows::empty(encoding(matrix), count, matrix.columns);
  const Element element = rows.encoding.element;
  const bool is_bias = matrix.name.ends_with("bias");
  if (!is_bias && matrix.rows == 1 && matrix.name.find("norm") != std::string::npos &&
      !is_quantized(rows.encoding)) {
    for (int64_t i = 0; i < count * matrix.columns; ++i) {
      store_float(rows.codes.data, dtype_of(element), i, 1);
    }
    return rows;
  }

  const float deviation =
      is_bias ? kBiasDeviation : 1 / std::sqrt(static_cast<float>(matrix.columns));
  const Pattern codes = code_pattern(element, deviation);
  const float step = deviation / codes.deviation;
  const Pattern scales = scale_pattern(rows.encoding.scale, step);
  std::fill_n(rows.row_scales.as<float>(), count, step / scales.deviation);

  uint64_t name_key = mix(seed_ + 1);
  for (const char letter : matrix.name) name_key = mix(name_key + static_cast<uint8_t>(letter));
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t key = mix(name_key + first_row + i);
    fill_row(key, codes, rows.codes, i);
    fill_row(mix(key), scales, rows.scales, i);
    if (rows.encoding.zero_points) {
      auto* zeros = rows.zero_points.as<int8_t>() + i * rows.groups();
      for (int64_t g = 0; g < rows.groups(); ++g) {
        zeros[g] = static_cast<int8_t>(static_cast<int>(mix(key + 1 + g) % 3) - 1);
      }
    }
    if (matrix.columns * bits_per_code(element) % 8 != 0) {
      rows.codes.as<uint8_t>()[(i + 1) * rows.row_bytes() - 1] &= 0xF;
    }
  }
  return rows;
}

}  // namespace nybble
