#include "formats/encoding.h"

#include <array>

#include "core/error.h"
#include "formats/descriptor.h"

namespace nybble {

std::string_view to_string(Format format) { return describe(format).name; }

Format parse_format(std::string_view name) {
  if (name == "int8_wo") return Format::int8;  // ModelOpt's name.
  std::string known;
  for (int i = 0; i < kFormatCount; ++i) {
    const auto format = static_cast<Format>(i);
    if (name == to_string(format)) return format;
    known += text("{}{}", i == 0 ? "" : ", ", to_string(format));
  }
  fail("format: expected one of {}, found '{}'", known, name);
}

Encoding encoding_of(Format format) { return describe(format).encoding; }

std::string to_string(const Encoding& encoding) {
  constexpr std::array kElements{"fp32", "fp16", "bf16", "e4m3", "e2m1", "int8", "int4"};
  constexpr std::array kScales{"", "e4m3", "e8m0", "f32"};
  const char* element = kElements.at(static_cast<size_t>(encoding.element));
  if (encoding.scale == ScaleType::none) return element;
  return text("{} with {} scales{} per {}", element,
              kScales.at(static_cast<size_t>(encoding.scale)),
              encoding.zero_points ? " and zero points" : "", encoding.group);
}

Format format_of(DType float_dtype) {
  require(is_float(float_dtype), "expected float32, float16 or bfloat16, found {}",
          to_string(float_dtype));
  if (float_dtype == DType::f32) return Format::fp32;
  return float_dtype == DType::f16 ? Format::fp16 : Format::bf16;
}

DType dtype_of(Element float_element) {
  if (float_element == Element::f16) return DType::f16;
  return float_element == Element::bf16 ? DType::bf16 : DType::f32;
}

}  // namespace nybble
