#pragma once

// One descriptor per format, for host and device code.

#include <cstdint>

#include "formats/encoding.h"
#include "formats/scalars.h"

namespace nybble {

constexpr int kFormatCount = static_cast<int>(Format::int4) + 1;
constexpr int kTileRows = 128;

// The widest set of values that one scale depends on.
enum class ScaleScope : uint8_t {
  block,  // A group of one row, or the whole row if the encoding has no groups.
  tile,   // A group of kTileRows rows.
  tensor,
};

struct Descriptor {
  const char* name = "";
  Encoding encoding;
  ScaleScope scope = ScaleScope::block;
  float largest_code = 1;  // What a block's largest magnitude is scaled to.
};

// A switch, because device code cannot index a host array.
NYBBLE_HOST_DEVICE constexpr Descriptor describe(Format format) {
  constexpr ScaleScope kBlock = ScaleScope::block;
  switch (format) {
    case Format::fp32:
      return {"fp32", {Element::f32}};
    case Format::fp16:
      return {"fp16", {Element::f16}};
    case Format::bf16:
      return {"bf16", {Element::bf16}};
    case Format::nvfp4:
      return {"nvfp4", {Element::e2m1, ScaleType::e4m3, 16}, ScaleScope::tensor, kE2M1Max};
    case Format::mxfp4:
      return {"mxfp4", {Element::e2m1, ScaleType::e8m0, 32}, kBlock, kE2M1Max};
    case Format::mxfp8:
      return {"mxfp8", {Element::e4m3, ScaleType::e8m0, 32}, kBlock, kE4M3Max};
    case Format::fp8:
      return {"fp8", {Element::e4m3}, ScaleScope::tensor, kE4M3Max};
    case Format::fp8_channel:
      return {"fp8-channel", {Element::e4m3}, kBlock, kE4M3Max};
    case Format::fp8_block:
      return {"fp8-block", {Element::e4m3, ScaleType::f32, 128}, ScaleScope::tile, kE4M3Max};
    case Format::int8:
      return {"int8", {Element::int8}, kBlock, 127};
    case Format::int4:
      return {"int4", {Element::int4, ScaleType::f32, 128}, kBlock, 7.5F};
  }
  return {};
}

}  // namespace nybble
