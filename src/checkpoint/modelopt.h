#pragma once

// ModelOpt's values of `quant_algo`. Of two that mean the same, the first is the one to write.

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "nybble/format.h"

namespace nybble {

struct Algorithm {
  std::string_view name;
  Format weights;
  std::optional<Format> input;
  bool static_input = false;
  int64_t group = 0;  // If not the format's own.
};

inline constexpr auto kAlgorithms = std::to_array<Algorithm>({
    {"NVFP4", Format::nvfp4, Format::nvfp4, true},
    {"NVFP4_AWQ", Format::nvfp4, Format::nvfp4, true},
    {"W4A16_NVFP4", Format::nvfp4},
    {"W4A8_NVFP4_FP8", Format::nvfp4, Format::fp8, true, 32},
    {"FP8", Format::fp8, Format::fp8, true},
    {"FP8_PER_CHANNEL_PER_TOKEN", Format::fp8_channel, Format::fp8_channel},
    {"FP8_PB_WO", Format::fp8_block},
    {"FP8_BLOCK_SCALES", Format::fp8_block, Format::fp8_block},
    {"MXFP8", Format::mxfp8, Format::mxfp8},
    {"MXFP4", Format::mxfp4, Format::mxfp4},
    {"W4A16_MXFP4", Format::mxfp4},
    {"W4A8_MXFP4_FP8", Format::mxfp4, Format::fp8_channel},
    {"W4A8_MXFP4_MXFP8", Format::mxfp4, Format::mxfp8},
    {"W8A16", Format::int8},
    {"W8A8_SQ_PER_CHANNEL", Format::int8, Format::int8, true},
    {"W4A16_AWQ", Format::int4},
    {"W4A8_AWQ", Format::int4, Format::fp8, true},
});

}  // namespace nybble
