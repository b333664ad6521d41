#pragma once

#include "nybble/format.h"

namespace nybble {

// What an op does to its first output, once that is rounded to its type: unless the format is
// fp32, the same as a QuantizeOp with these settings.
struct OutputRounding {
  Format format = Format::fp32;
  float amax = 0;
  // Only for fp8 with an amax: the output is u8, and holds the E4M3 codes, in steps of amax / 448.
  bool codes = false;

  constexpr bool rounds() const { return format != Format::fp32; }

  void visit(auto&& field) {
    field("output_format", format);
    field("output_amax", amax);
    field("output_codes", codes);
  }
};

// Quantizes and dequantizes x, of any rank and float type, keeping both. Blocks run along the last
// axis. No scale is taken from more than one row:
//
//   nvfp4              blocks of 16, under the global scale amax / 2688
//   mxfp4, mxfp8       blocks of 32
//   fp8, int8          one static scale from amax; if amax is 0, one per row
//   fp8-channel        one scale per row
//   fp8-block, int4    blocks of 128
//
// If amax is 0, NVFP4 takes it from each row.
struct QuantizeOp {
  static constexpr const char* kName = "quantize";

  Format format = Format::nvfp4;
  float amax = 0;      // The calibrated largest magnitude.
  bool codes = false;  // As in OutputRounding.

  void visit(auto&& field) {
    field("format", format);
    field("amax", amax);
    field("codes", codes);
  }
};

}  // namespace nybble
