#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/encoding.h"

namespace nybble {

constexpr int64_t kWholeAxis = 0;

// How a config says that one module is quantized.
struct Scheme {
  Format format = Format::fp8;
  // The values that share a stored scale. NVFP4's global scale comes on top.
  int64_t tile_rows = 1;
  int64_t tile_columns = encoding_of(format).group;
  bool zero_points = false;

  std::optional<Format> input;  // Unset for weight-only.
  bool static_input = false;    // Whether the input's scale is stored.
  std::string input_substitution;

  bool names_module = false;  // By its full name, so that it cannot be an oversight.

  Encoding encoding() const {
    Encoding result = encoding_of(format);
    if (result.scale == ScaleType::e4m3 || result.scale == ScaleType::e8m0) return result;
    // Where the encoding needs groups, a scale of the whole row is repeated for each.
    if (tile_columns != kWholeAxis || result.group != 0 || zero_points) {
      result.scale = ScaleType::f32;
      result.group = tile_columns == kWholeAxis ? 128 : static_cast<int32_t>(tile_columns);
    }
    result.zero_points = zero_points;
    return result;
  }
};

}  // namespace nybble
