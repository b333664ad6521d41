#pragma once

// Rounds blocks so that they lose the least, and finds the scales at which they do.

#include <array>
#include <cstdint>
#include <span>

#include "formats/scale_rule.h"

namespace nybble {

constexpr int kLanes = 16;
constexpr int kLargestBlock = 128;
using Lanes = std::array<float, kLanes>;

// kLanes blocks side by side, so that the loops over them vectorise.
struct Blocks {
  std::span<const Lanes> values;  // At most kLargestBlock.
  float global_scale = 1;
  // A block with errors e loses |R e|^2, where R is upper triangular and the identity if null.
  // Values are rounded from last to first, each making up for the errors so far.
  const float* factor = nullptr;
  int64_t factor_stride = 0;
};

// Replaces each block's largest magnitude by the maximum that loses the least.
void search_maxima(const ScaleRule& rule, const Blocks& blocks, Lanes& maxima);

// Writes each value as it will be decoded. Needs a factor.
void round_blocks(const ScaleRule& rule, const Blocks& blocks, const Lanes& maxima, Lanes* rounded);

}  // namespace nybble
