// The ops that round their output on the way out. What they round is exact in bf16 here, so that
// no value can tip the other way than in the reference.

#include <algorithm>
#include <array>
#include <cmath>

#include "conformance/case.h"
#include "core/error.h"
#include "core/numeric.h"
#include "graph/ops/dense_attention.h"

namespace nybble::test {
namespace {

constexpr float kAmax = 2.5F;  // Some values saturate.
constexpr std::array kFixedRoundings{OutputRounding{Format::nvfp4, kAmax},
                                     OutputRounding{Format::fp8, kAmax},
                                     OutputRounding{Format::fp8, kAmax, true}};

Case case_of(const std::string& name, const OutputRounding& rounding) {
  return {.name = text("{}, output in {}{}", name, to_string(rounding.format),
                       rounding.codes ? " codes" : ""),
          .tolerance = rounding.codes ? kExact : rounding_tolerance(DType::bf16)};
}

// A query that sees one key gives that key's value.
void add_attention(Cases& cases, const OutputRounding& rounding, int32_t head_size) {
  GraphBuilder b;
  const Dim batch = b.symbol("batch");
  const Dim width{3 * int64_t{head_size}};
  b.node(DenseAttentionOp{.heads = 3, .kv_heads = 3, .head_size = head_size, .rounding = rounding},
         {b.input("queries", DType::bf16, {batch, {140}, width}),
          b.input("keys", DType::bf16, {batch, {1}, width}),
          b.input("values", DType::bf16, {batch, {1}, width})});
  Case test = case_of(text("heads of {}", head_size), rounding);
  test.steps = steps_at({1, 30});
  add_case(cases, std::move(test), b);
}

// A row of ones, half of them negative, comes out as its gains with those signs.
void add_norm(Cases& cases, const OutputRounding& rounding, int64_t width) {
  Case test = case_of(text("width {}", width), rounding);
  test.steps = steps_at({1, 70, width > 1024 ? 3 : 1900}, [](std::span<const Tensor> inputs) {
    const std::span<float> x = floats(inputs[0]);
    for (size_t i = 0; i < x.size(); i += 2) x[i + 1] = -(x[i] = std::copysign(1.0F, x[i]));
  });
  const Weight gain =
      test.weights->add({.name = "gain", .columns = width}, {}, [=](Rows& made, int64_t /*row*/) {
        const Tensor gains = random_tensor({width}, 1).to(DType::bf16).to(DType::f32);
        std::ranges::copy(floats(gains), made.codes.as<float>());
      });
  GraphBuilder b;
  b.node(RmsNormOp{.epsilon = 0, .centred = true, .rounding = rounding},
         {b.input("x", DType::bf16, {b.symbol("rows"), {width}})}, {b.weight(gain)});
  add_case(cases, std::move(test), b);
}

void add_rounded_input(Cases& cases, Format format) {
  GraphBuilder b;
  b.node(RmsNormOp{.centred = true, .input_format = format, .input_amax = kAmax},
         {b.input("x", DType::bf16, {b.symbol("rows"), {400}})});
  // The rounded input is itself held in bf16.
  add_case(cases,
           {.name = text("input in {}", to_string(format)),
            .tolerance = 2 * rounding_tolerance(DType::bf16),
            .steps = steps_at({1, 1900})},
           b);
}

}  // namespace

void add_rounding_cases(Cases& cases, DType dtype) {
  if (dtype != DType::bf16) return;  // Only the GPU's kernels round.
  for (const OutputRounding& rounding : kFixedRoundings) {
    for (const int32_t head_size : {64, 96, 256}) add_attention(cases, rounding, head_size);
    if (rounding.format == Format::fp8) add_attention(cases, rounding, 72);
    for (const int64_t width : {48, 1024, 8192}) add_norm(cases, rounding, width);
  }
  for (const Format format : {Format::mxfp4, Format::mxfp8}) add_norm(cases, {format}, 160);
  for (const Format format : {Format::nvfp4, Format::fp8}) add_rounded_input(cases, format);
  for (const int64_t width : {147, 256}) {
    GraphBuilder b;
    b.quantize(b.input("x", dtype, {b.symbol("rows"), {width}}), {Format::fp8, kAmax, true});
    add_case(cases, {.name = text("codes of {}", width), .steps = steps_at({1, 50})}, b);
  }
}

}  // namespace nybble::test
