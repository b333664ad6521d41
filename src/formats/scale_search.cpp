#include "formats/scale_search.h"

#include <algorithm>
#include <cmath>

#include "formats/vectorize.h"

namespace nybble {
namespace {

// The value of the code nearest to x.
template <Format kFormat>
float nearest(float x) {
  constexpr Element kElement = describe(kFormat).encoding.element;
  if constexpr (kElement == Element::e2m1) {
    // Adding a number whose last bit weighs as much as the code's makes the hardware round.
    const float magnitude = std::min(std::abs(x), kE2M1Max);
    const float shifter =
        float_from_bits(bits_of(std::max(magnitude, 1.0F)) & 0x7F800000) * 0x1p22F;
    return std::copysign(magnitude + shifter - shifter, x);
  } else if constexpr (kElement == Element::e4m3) {
    return Minifloat<4, 3>::decode(encode_e4m3(x));
  } else {
    constexpr float kLimit = 1 << (bits_per_code(kElement) - 1);
    return std::rint(std::min(std::max(x, -kLimit), kLimit - 1));
  }
}

constexpr int candidate_count(Format format) {
  return format == Format::mxfp4 ? 2 : (format == Format::nvfp4 ? 9 : 12);
}

// NVFP4 tries every scale that puts the largest magnitude between 3.5 and 7, MXFP4 the exponent
// below too, and int4 clips by up to a third.
template <Format kFormat>
float candidate(int index, float amax, float global_scale) {
  if constexpr (kFormat == Format::nvfp4) {
    const int byte = block_scale(kFormat, amax, global_scale).byte + index - 2;
    return Minifloat<4, 3>::decode(std::min(std::max(byte, 1), 0x7E)) * kE2M1Max * global_scale;
  } else {
    return amax * (1 - static_cast<float>(index) * (kFormat == Format::mxfp4 ? 0.5F : 0.03F));
  }
}

// Returns each block's loss, in units of `units` squared, which keeps it within range.
template <Format kFormat, bool kCompensate>
Lanes round_at(const ScaleRule& rule, const Blocks& blocks, const Lanes& maxima, const Lanes& units,
               Lanes* __restrict rounded) {
  Lanes steps;
  Lanes inverses;
  for (int lane = 0; lane < kLanes; ++lane) {
    steps[lane] = rule.scale<kFormat>(maxima[lane], blocks.global_scale).step;
    inverses[lane] = 1 / steps[lane];
  }
  const auto size = std::ssize(blocks.values);
  std::array<Lanes, kLargestBlock> errors;
  Lanes loss{};
  for (int64_t i = size - 1; i >= 0; --i) {
    const Lanes values = blocks.values[i];
    Lanes carried{};
    float weight = 1;
    if constexpr (kCompensate) {
      const float* row = blocks.factor + i * blocks.factor_stride;
      weight = row[i];
      for (int64_t j = size - 1; j > i; --j) {
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) carried[lane] += row[j] * errors[j][lane];
      }
    }
    const float inverse_weight = 1 / weight;
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      const float target =
          kCompensate ? values[lane] + carried[lane] * inverse_weight : values[lane];
      const float result = nearest<kFormat>(target * inverses[lane]) * steps[lane];
      const float missed = (target - result) * weight * units[lane];
      loss[lane] += missed * missed;
      rounded[i][lane] = result;
      if constexpr (kCompensate) errors[i][lane] = values[lane] - result;
    }
  }
  return loss;
}

template <Format kFormat, bool kCompensate>
NYBBLE_VECTORIZE void search(const ScaleRule& rule, const Blocks& blocks, Lanes& maxima) {
  const Lanes amax = maxima;
  Lanes units;
  for (int lane = 0; lane < kLanes; ++lane) units[lane] = 1 / positive_or_one(amax[lane]);
  Lanes least;
  least.fill(INFINITY);
  std::array<Lanes, kLargestBlock> rounded;
  for (int index = 0; index < candidate_count(kFormat); ++index) {
    Lanes tried;
    for (int lane = 0; lane < kLanes; ++lane) {
      tried[lane] = candidate<kFormat>(index, amax[lane], blocks.global_scale);
    }
    const Lanes loss = round_at<kFormat, kCompensate>(rule, blocks, tried, units, rounded.data());
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      maxima[lane] = loss[lane] < least[lane] ? tried[lane] : maxima[lane];
      least[lane] = loss[lane] < least[lane] ? loss[lane] : least[lane];
    }
  }
}

template <Format kFormat>
NYBBLE_VECTORIZE void round_compensated(const ScaleRule& rule, const Blocks& blocks,
                                        const Lanes& maxima, Lanes* rounded) {
  round_at<kFormat, true>(rule, blocks, maxima, {}, rounded);
}

}  // namespace

void search_maxima(const ScaleRule& rule, const Blocks& blocks, Lanes& maxima) {
  with_quantized_format(rule.format, [&]<Format kFormat> {
    if constexpr (bits_per_code(describe(kFormat).encoding.element) == 4) {
      auto* run = blocks.factor == nullptr ? search<kFormat, false> : search<kFormat, true>;
      run(rule, blocks, maxima);
    }
  });
}

void round_blocks(const ScaleRule& rule, const Blocks& blocks, const Lanes& maxima,
                  Lanes* rounded) {
  with_quantized_format(rule.format, [&]<Format kFormat> {
    round_compensated<kFormat>(rule, blocks, maxima, rounded);
  });
}

}  // namespace nybble
