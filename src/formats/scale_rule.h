#pragma once

#include <cstdint>

#include "formats/block_codec.h"

namespace nybble {

// How a matrix gets its scales. Every scale follows from a maximum: the value that the largest code
// stands for. That is the block's largest magnitude, unless a search finds a better one.
struct ScaleRule {
  Format format = Format::nvfp4;
  DType source = DType::f32;  // The type that the values had before they were widened.
  bool search = false;
  int32_t group = describe(format).encoding.group;  // int4 may have a smaller one.
  DType stored = DType::f32;                        // The type that holds float scales.

  Encoding encoding() const {
    Encoding result = describe(format).encoding;
    result.group = group;
    return result;
  }
  // With 8 bits, clipping costs more than a finer step gains.
  bool searches() const { return search && bits_per_code(encoding().element) == 4; }

  // Only NVFP4 has one. A search needs room above the largest block's scale. It also takes a power
  // of two, so that sharing a global scale with other matrices changes no value.
  float global_scale(float tensor_amax) const {
    if (format != Format::nvfp4) return 1;
    const float tight = nvfp4_global_scale(tensor_amax);
    return search ? exp2f(ceilf(log2f(1.5F * tight))) : tight;
  }

  template <Format kFormat>
  BlockScale scale(float maximum, float global_scale) const {
    BlockScale result = block_scale(kFormat, maximum, global_scale, source);
    if constexpr (bits_per_code(describe(kFormat).encoding.element) == 8 &&
                  kFormat != Format::mxfp8) {
      result.step = positive_or_one(round_to(stored, result.step));
    }
    return result;
  }
};

// Calls f with the format as a compile-time constant.
template <int kIndex = static_cast<int>(Format::nvfp4), class F>
void with_quantized_format(Format format, const F& f) {
  if (static_cast<int>(format) == kIndex) {
    f.template operator()<static_cast<Format>(kIndex)>();
  } else if constexpr (kIndex + 1 < kFormatCount) {
    with_quantized_format<kIndex + 1>(format, f);
  }
}

}  // namespace nybble
