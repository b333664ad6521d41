#include "formats/row_encoder.h"

#include <algorithm>
#include <cmath>

#include "formats/scale_search.h"
#include "formats/vectorize.h"

namespace nybble {
namespace {

// Magnitudes order like their bit patterns, and integer maxima vectorise and keep NaN.
float raised(float amax, const float* values, int64_t count) {
  uint32_t largest = bits_of(amax);
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7FFFFFFF);
  return float_from_bits(largest);
}

template <Format kFormat>
NYBBLE_VECTORIZE void block_steps(float* __restrict blocks, int64_t count, float global_scale,
                                  ScaleRule rule, uint8_t* __restrict bytes) {
  constexpr ScaleType kType = describe(kFormat).encoding.scale;
  for (int64_t i = 0; i < count; ++i) {
    const BlockScale scale = rule.scale<kFormat>(blocks[i], global_scale);
    blocks[i] = scale.step;
    if constexpr (kType == ScaleType::e4m3 || kType == ScaleType::e8m0) bytes[i] = scale.byte;
  }
}

template <Format kFormat, DType kSource>
NYBBLE_VECTORIZE void encode_elements(const float* values, const float* steps, int64_t count,
                                      uint8_t* __restrict codes) {
  for (int64_t i = 0; i < count; ++i) {
    codes[i] = encode_element(kFormat, values[i], steps[i], kSource);
  }
}

NYBBLE_VECTORIZE void pack_nibbles(const uint8_t* nibbles, int64_t bytes,
                                   uint8_t* __restrict codes) {
  for (int64_t i = 0; i < bytes; ++i) codes[i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
}

NYBBLE_VECTORIZE void narrow(std::span<const float> values, DType dtype, void* to) {
  for (int64_t i = 0; i < std::ssize(values); ++i) store_float(to, dtype, i, values[i]);
}

}  // namespace

NYBBLE_VECTORIZE void raise_maxima(std::span<const float> values, int64_t group, float* maxima) {
  const auto count = std::ssize(values);
  for (int64_t first = 0; first < count; first += group, ++maxima) {
    *maxima = raised(*maxima, values.data() + first, std::min(group, count - first));
  }
}

RowEncoder::RowEncoder(const ScaleRule& rule, int64_t columns) : rule_(rule), columns_(columns) {
  const int64_t group = rule.group;
  blocks_.resize(group == 0 ? 1 : ceil_div(columns, group));
  steps_.resize(group == 0 ? columns : round_up(columns, group));
  nibbles_.resize(round_up(columns, 2));
}

template <Format kFormat>
void RowEncoder::write_scales(float global_scale, Rows& to, int64_t row) {
  constexpr Encoding kEncoding = describe(kFormat).encoding;
  const auto count = std::ssize(blocks_);
  uint8_t* stored = to.scales.as<uint8_t>() + row * to.groups() * size_of(to.scales.dtype);
  block_steps<kFormat>(blocks_.data(), count, global_scale, rule_, stored);
  if constexpr (kEncoding.scale == ScaleType::f32) {
    std::ranges::copy(blocks_, to.scales.as<float>() + row * count);
  }
  to.row_scales.as<float>()[row] = kEncoding.group == 0 ? blocks_[0] : global_scale;

  const int64_t group = kEncoding.group == 0 ? columns_ : rule_.group;
  for (int64_t i = 0; i < count; ++i) std::fill_n(steps_.data() + i * group, group, blocks_[i]);
}

template <Format kFormat>
void RowEncoder::write_codes(const float* values, uint8_t* codes) {
  constexpr bool kPacked = bits_per_code(describe(kFormat).encoding.element) == 4;
  auto* encode = encode_elements<kFormat, DType::f32>;
  if constexpr (rounds_twice(kFormat)) {
    if (rule_.source == DType::bf16) encode = encode_elements<kFormat, DType::bf16>;
    if (rule_.source == DType::f16) encode = encode_elements<kFormat, DType::f16>;
  }
  encode(values, steps_.data(), columns_, kPacked ? nibbles_.data() : codes);
  if (kPacked) pack_nibbles(nibbles_.data(), ceil_div(columns_, 2), codes);
}

void RowEncoder::write(const float* values, float global_scale, Rows& to, int64_t row) {
  with_quantized_format(rule_.format, [&]<Format kFormat> {
    write_scales<kFormat>(global_scale, to, row);
    write_codes<kFormat>(values, to.codes.as<uint8_t>() + row * to.row_bytes());
  });
}

void RowEncoder::search(std::span<const float> values, float global_scale) {
  const int64_t group = rule_.group;
  std::array<Lanes, kLargestBlock> storage;
  const std::span side_by_side(storage.data(), group);
  for (int64_t first = 0; first < std::ssize(blocks_); first += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, std::ssize(blocks_) - first);
    std::ranges::fill(side_by_side, Lanes{});
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const auto block = values.subspan((first + lane) * group);
      const int64_t size = std::min(group, std::ssize(block));
      for (int64_t i = 0; i < size; ++i) side_by_side[i][lane] = block[i];
    }
    Lanes maxima{};
    std::copy_n(&blocks_[first], lanes, maxima.begin());
    search_maxima(rule_, {side_by_side, global_scale}, maxima);
    std::copy_n(maxima.begin(), lanes, &blocks_[first]);
  }
}

void RowEncoder::encode_at(std::span<const float> values, std::span<const float> maxima,
                           float global_scale, Rows& to, int64_t row) {
  std::ranges::copy(maxima, blocks_.begin());
  write(values.data(), global_scale, to, row);
}

bool RowEncoder::encode(std::span<const float> values, std::span<const float> shared_amax, Rows& to,
                        int64_t row) {
  const Encoding& encoding = to.encoding;
  if (!is_quantized(encoding)) {
    narrow(values, dtype_of(encoding.element), to.codes.as<uint8_t>() + row * to.row_bytes());
    return true;
  }

  const bool has_global_scale = rule_.format == Format::nvfp4;
  if (shared_amax.empty() || has_global_scale) {
    std::ranges::fill(blocks_, 0.0F);
    raise_maxima(values, encoding.group == 0 ? columns_ : encoding.group, blocks_.data());
  } else {
    std::ranges::copy(shared_amax, blocks_.begin());
  }
  float amax = has_global_scale ? shared_amax[0] : 0;
  raise_maxima(blocks_, std::ssize(blocks_), &amax);
  if (!std::isfinite(amax)) return false;

  const float global_scale = rule_.global_scale(amax);
  if (rule_.searches()) search(values, global_scale);
  write(values.data(), global_scale, to, row);
  return true;
}

}  // namespace nybble
