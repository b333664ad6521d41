#include "conformance/case.h"

namespace nybble::test {

std::vector<Encoding> all_encodings() {
  std::vector<Encoding> encodings;
  for (const Format format :
       {Format::fp32, Format::fp16, Format::bf16, Format::nvfp4, Format::mxfp4, Format::mxfp8,
        Format::fp8, Format::fp8_block, Format::int8}) {
    encodings.push_back(encoding_of(format));
  }
  for (const Element element : {Element::int8, Element::int4}) {
    for (const int32_t group : {32, 64, 128}) {
      for (const bool zero_points : {false, true}) {
        encodings.push_back({element, ScaleType::f32, group, zero_points});
      }
    }
  }
  encodings.push_back({Element::int4, ScaleType::f32, 96, true});
  return encodings;
}

Cases all_cases(DType dtype) {
  Cases cases;
  add_attention_cases(cases, dtype);
  add_dense_attention_cases(cases, dtype);
  add_general_op_cases(cases, dtype);
  add_linear_cases(cases, dtype);
  add_moe_cases(cases, dtype);
  add_recurrent_cases(cases, dtype);
  add_rounding_cases(cases, dtype);
  add_sample_cases(cases);
  add_small_op_cases(cases, dtype);
  return cases;
}

}  // namespace nybble::test
