#include "conformance/case.h"

#include "formats/block_codec.h"

namespace nybble::test {

decltype(Step::edit) rounded_input(const QuantizeOp& op) {
  return [=](std::span<const Tensor> inputs) {
    const int64_t width = inputs[0].shape.back();
    const int64_t group = encoding_of(op.format).group;
    for (int64_t first = 0; first < inputs[0].count(); first += width) {
      const std::span<float> row = floats(inputs[0]).subspan(first, width);
      float largest = 0;
      for (float& x : row) {
        if (first / width % 64 == 3) x *= 2e-5F;
        largest = std::max(largest, std::abs(x));
      }
      for (int64_t at = 0; at < width; at += group) {
        fake_quantize_block(op.format, &row[at], std::min(group, width - at),
                            op.amax == 0 ? largest : op.amax);
      }
    }
  };
}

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
  for (const int32_t group : {32, 64}) encodings.push_back({Element::e4m3, ScaleType::f32, group});
  encodings.push_back({Element::int4, ScaleType::f32, 96, true});
  return encodings;
}

Cases all_cases(DType dtype) {
  Cases cases;
  add_attention_cases(cases, dtype);
  add_dense_attention_cases(cases, dtype);
  add_general_op_cases(cases, dtype);
  add_latent_cases(cases, dtype);
  add_linear_cases(cases, dtype);
  add_moe_cases(cases, dtype);
  add_recurrent_cases(cases, dtype);
  add_rounding_cases(cases, dtype);
  add_sample_cases(cases);
  add_small_op_cases(cases, dtype);
  return cases;
}

}  // namespace nybble::test
