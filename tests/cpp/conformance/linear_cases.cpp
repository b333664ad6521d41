#include <algorithm>
#include <array>
#include <cstring>

#include "conformance/case.h"
#include "core/error.h"
#include "formats/scalars.h"
#include "graph/weights.h"
#include "support/quantize_rows.h"

namespace nybble::test {
namespace {

struct Spec {
  std::string name;
  Encoding encoding = encoding_of(Format::nvfp4);
  int64_t inputs = 256;
  int64_t outputs = 160;
  LinearOp op;
  bool gate = false;
  bool bias = false;
  bool gate_bias = false;
  std::vector<Step> steps = steps_at(token_counts());
  TestWeights::Edit edit_up;
  TestWeights::Edit edit_gate;
};

void add(Cases& cases, DType dtype, const Spec& spec) {
  Case test{.name = text("{}, {} x {}, {}", to_string(spec.encoding), spec.outputs, spec.inputs,
                         spec.name),
            .tolerance = kLinearTolerance,
            .steps = spec.steps};
  GraphBuilder b;
  const auto matrix = [&](const char* name, const TestWeights::Edit& edit) {
    return b.weight(test.weights->add({name, 1, spec.outputs, spec.inputs}, spec.encoding, edit));
  };
  const auto bias = [&](const char* name) {
    return b.weight(test.weights->add_vectors(name, 1, spec.outputs));
  };
  b.linear(b.input("x", dtype, {b.symbol("tokens"), {spec.inputs}}),
           {.up = matrix("up", spec.edit_up),
            .gate = spec.gate ? matrix("gate", spec.edit_gate) : kAbsent,
            .up_bias = spec.bias ? bias("up_bias") : kAbsent,
            .gate_bias = spec.gate_bias ? bias("gate_bias") : kAbsent},
           spec.op);
  add_case(cases, std::move(test), b);
}

// Rows as a quantizer writes them, off centre so that zero points and the lowest codes are used.
void quantize_skewed(Rows& rows, int64_t first_row) {
  for (int64_t i = 0; i < rows.rows; ++i) {
    const Tensor row = random_tensor({1, rows.columns}, first_row + i);
    const float centre = static_cast<float>((first_row + i) % 5 - 2);
    for (float& value : floats(row)) value = (value + centre) / 20;
    copy_rows(quantize_rows(row, rows.encoding), 0, 1, rows, i);
  }
}

// Moves each row's e4m3 numbers to an exponent of its own, subnormals included, and makes up for
// that in the row's scale, so that an error in any binade shows.
void sweep_exponents(Rows& rows, int64_t first_row) {
  const Tensor& numbers = rows.encoding.element == Element::e4m3 ? rows.codes : rows.scales;
  const int64_t width = numbers.shape[1];
  for (int64_t i = 0; i < rows.rows; ++i) {
    const auto exponent = static_cast<uint8_t>((first_row + i) % 15 << 3);
    for (uint8_t& byte : std::span(numbers.as<uint8_t>() + i * width, width)) {
      byte = (byte & 0x87) | exponent;
    }
    rows.row_scales.as<float>()[i] *= 100 / decode_e4m3(exponent | 4);
  }
}

void add_encodings(Cases& cases, DType dtype) {
  for (const Encoding& encoding : all_encodings()) {
    add(cases, dtype, {.name = "plain", .encoding = encoding, .inputs = 588, .outputs = 50});
    add(cases, dtype,
        {.name = "gated, biases",
         .encoding = encoding,
         .op = {Activation::silu},
         .gate = true,
         .bias = true,
         .gate_bias = true});
    add(cases, dtype,
        {.name = "quantized from floats",
         .encoding = encoding,
         .inputs = 333,
         .outputs = 67,
         .steps = steps_at({2, 40}),
         .edit_up = quantize_skewed});
  }
  for (const Format format : {Format::nvfp4, Format::fp8}) {
    add(cases, dtype,
        {.name = "every exponent",
         .encoding = encoding_of(format),
         .steps = steps_at({1, 70}),
         .edit_up = sweep_exponents});
  }
}

void add_epilogues(Cases& cases, DType dtype) {
  for (const Activation activation :
       {Activation::none, Activation::silu, Activation::gelu, Activation::gelu_tanh,
        Activation::relu2, Activation::clamped_swiglu, Activation::quick_gelu, Activation::relu}) {
    const bool clamps = activation == Activation::clamped_swiglu;
    Spec spec{.name = text("{} with a gate", to_string(activation)),
              .outputs = 75,
              .op = {activation},
              .gate = true,
              .bias = clamps,
              .gate_bias = activation == Activation::gelu,
              .steps = steps_at({1, 5, 70}),
              .edit_up = scale_rows(clamps ? 6 : 1),
              .edit_gate = scale_rows(clamps ? 6 : 1)};
    add(cases, dtype, spec);
    if (clamps) continue;
    spec.name = text("{} with a bias", to_string(activation));
    spec.gate = spec.gate_bias = false;
    spec.bias = true;
    add(cases, dtype, spec);
  }
}

void add_shapes(Cases& cases, DType dtype) {
  for (const int64_t outputs : {32, 48}) {
    add(cases, dtype,
        {.name = "narrow", .inputs = 2048, .outputs = outputs, .steps = steps_at({1, 300})});
  }
  add(cases, dtype, {.name = "smallest", .inputs = 1, .outputs = 1, .steps = steps_at({40, 100})});
  add(cases, dtype, {.name = "many rows", .inputs = 64, .outputs = 72, .steps = steps_at({4100})});
  for (const Format format : {Format::nvfp4, Format::bf16}) {
    add(cases, dtype,
        {.name = "deep",
         .encoding = encoding_of(format),
         .inputs = 14336,
         .outputs = 200,
         .steps = steps_at({1, 8, 16, 65})});
    add(cases, dtype,
        {.name = "logits",
         .encoding = encoding_of(format),
         .inputs = 192,
         .outputs = 20011,
         .op = {.f32_output = true},
         .steps = steps_at({1, 4, 40})});
  }
  for (const Format format : {Format::fp8, Format::fp8_block}) {
    add(cases, dtype,
        {.name = "deep",
         .encoding = encoding_of(format),
         .inputs = 14336,
         .outputs = 64,
         .steps = steps_at({3, 130})});
  }
  add(cases, dtype,
      {.name = "a layer's size", .inputs = 2048, .outputs = 5120, .steps = steps_at({1, 4, 32})});
}

void add_scales(Cases& cases, DType dtype) {
  add(cases, dtype,
      {.name = "gate and up with different global scales",
       .op = {Activation::silu},
       .gate = true,
       .edit_up = scale_rows(1000.0F / 2140)});

  // The sum is 8.8e7 before the global scale brings it down to 880.8.
  add(cases, dtype,
      {.name = "largest codes and scales",
       .inputs = 4096,
       .outputs = 64,
       .steps = steps_at({1, 70}, [](auto inputs) { std::ranges::fill(floats(inputs[0]), 8.0F); }),
       .edit_up = [](Rows& rows, int64_t /*first_row*/) {
         std::memset(rows.codes.data, encode_e2m1(6) * 0x11, rows.codes.bytes());
         std::memset(rows.scales.data, encode_e4m3(448), rows.scales.bytes());
         std::ranges::fill(floats(rows.row_scales), 1e-5F);
       }});

  add(cases, dtype,
      {.name = "rows of very different sizes",
       .steps = steps_at({6, 70}, [](auto inputs) {
         const int64_t width = inputs[0].shape[1];
         for (int64_t i = 0; i < inputs[0].count(); ++i) {
           floats(inputs[0])[i] *= std::array{1e-7F, 1.0F, 1e6F}.at(i / width % 3);
         }
       })});
}

// Each row of x picks one column of weights that bf16 holds, also as a product of two. So no
// rounding tips the other way.
void add_rounding(Cases& cases, DType dtype) {
  const auto pick_columns = [](auto inputs) {
    const int64_t width = inputs[0].shape[1];
    for (int64_t i = 0; i < inputs[0].count(); ++i) {
      floats(inputs[0])[i] = i % width == i / width * 7 % width ? 1 : 0;
    }
  };
  const auto plain_scales = [](Rows& rows, int64_t /*first_row*/) {
    std::ranges::fill(floats(rows.row_scales), 0x1p-7F);
  };
  for (const OutputRounding& rounding : {OutputRounding{Format::nvfp4, 21},
                                         {Format::fp8, 7},
                                         {Format::fp8, 7, true},
                                         {Format::mxfp8}}) {
    for (const bool gate : {false, true}) {
      add(cases, dtype,
          {.name = text("rounded to {}{}{}", to_string(rounding.format),
                        rounding.codes ? " codes" : "", gate ? ", gated" : ""),
           .encoding = encoding_of(Format::fp8),
           .op = {.rounding = rounding},
           .gate = gate,
           .steps = steps_at({2, 150}, pick_columns),
           .edit_up = plain_scales,
           .edit_gate = plain_scales});
    }
  }
}

void add_input_codes(Cases& cases) {
  const auto draw_codes = [](auto inputs) {
    const Tensor values = random_tensor(inputs[0].shape, 5);
    std::ranges::transform(floats(values), inputs[0].template as<uint8_t>(),
                           [](float x) { return encode_e4m3(50 * x); });
  };
  for (const Format format : {Format::fp8, Format::fp8_block}) {
    add(cases, DType::u8,
        {.name = "FP8 codes",
         .encoding = encoding_of(format),
         .inputs = 592,
         .op = {.activation = Activation::gelu, .input_amax = 5},
         .bias = true,
         .steps = steps_at({1, 11, 300}, draw_codes)});
  }
}

// What block-scaled tensor cores take.
void add_rounded_inputs(Cases& cases, DType dtype) {
  for (const QuantizeOp x :
       {QuantizeOp{Format::nvfp4, 4}, {Format::nvfp4}, {Format::mxfp8}, {Format::mxfp4}}) {
    const bool mx = x.format != Format::nvfp4;
    add(cases, dtype,
        {.name = text("x rounded to {} with amax {}", to_string(x.format), x.amax),
         .encoding = encoding_of(mx ? Format::mxfp4 : Format::nvfp4),
         .inputs = x.amax == 0 ? 150 : 1120,
         .outputs = 267,
         .op = {.activation = mx ? Activation::silu : Activation::none,
                .x_format = x.format,
                .x_amax = x.amax},
         .gate = mx,
         .bias = x.amax == 0,
         .steps = steps_at({1, 13, 150}, rounded_input(x)),
         .edit_up = x.amax == 0 ? TestWeights::Edit{} : sweep_exponents});
  }
}

// The form that the passes give the projections of queries, keys and values, here at rank 3.
void add_joined(Cases& cases, DType dtype) {
  Case test{.name = "three matrices joined, with different global scales",
            .tolerance = kLinearTolerance,
            .steps = steps_at({1, 20})};
  const auto part = [&](const char* name, int64_t rows, float factor) {
    return test.weights->add({name, 1, rows, 128}, encoding_of(Format::nvfp4), scale_rows(factor));
  };
  const Weight q = part("q", 72, 1);
  const Weight k = part("k", 24, 2.14F);
  const Weight v = part("v", 24, 0.3F);
  const Weight q_bias = test.weights->add_vectors("q_bias", 1, 72);
  const Weight kv_bias = test.weights->add_vectors("kv_bias", 1, 24);
  GraphBuilder b;
  b.linear(b.input("x", dtype, {{3}, b.symbol("tokens"), {128}}),
           {.up = b.weight(join_rows(std::array{&q, &k, &v})),
            .up_bias = b.weight(join_vectors(std::array{&q_bias, &kv_bias, &kv_bias}))});
  add_case(cases, std::move(test), b);
}

}  // namespace

void add_linear_cases(Cases& cases, DType dtype) {
  add_encodings(cases, dtype);
  add_epilogues(cases, dtype);
  add_shapes(cases, dtype);
  add_scales(cases, dtype);
  add_rounded_inputs(cases, dtype);
  add_joined(cases, dtype);
  if (dtype == DType::bf16) {  // The CPU leaves these to ops of their own.
    add_rounding(cases, dtype);
    add_input_codes(cases);
  }
}

}  // namespace nybble::test
