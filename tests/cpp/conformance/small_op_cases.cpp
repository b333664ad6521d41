#include <algorithm>
#include <array>
#include <cmath>

#include "conformance/case.h"
#include "core/error.h"
#include "graph/ops/cast.h"
#include "graph/ops/collectives.h"
#include "graph/ops/embedding.h"

namespace nybble::test {
namespace {

constexpr std::array kFloatTypes{DType::f32, DType::f16, DType::bf16};

Case rounded_case(std::string name, DType dtype, const decltype(Step::edit)& edit = {}) {
  return {.name = std::move(name),
          .tolerance = rounding_tolerance(dtype),
          .steps = steps_at({0, 1, 3, 130}, edit)};
}

ValueId rows_input(GraphBuilder& b, DType dtype, int64_t width) {
  return b.input("x", dtype, {b.symbol("rows"), {width}});
}

// Indices that run from below zero to past `count`.
void fill_indices(const Tensor& indices, int64_t count) {
  for (int64_t i = 0; i < indices.count(); ++i) {
    ints(indices)[i] = static_cast<int32_t>((i * 7 + 5) % (count + 4) - 2);
  }
}

void add_activate(Cases& cases, DType dtype) {
  const auto widen = [](std::span<const Tensor> inputs) {
    for (const Tensor& input : inputs) {
      for (float& x : floats(input)) x *= x > 3 || x < -3 ? 40 : 4;
    }
  };
  for (const Activation activation :
       {Activation::none, Activation::silu, Activation::gelu, Activation::gelu_tanh,
        Activation::relu2, Activation::clamped_swiglu, Activation::quick_gelu, Activation::relu}) {
    for (const bool gated : {false, true}) {
      if (!gated && activation == Activation::clamped_swiglu) continue;
      GraphBuilder b;
      const ValueId x = rows_input(b, dtype, 163);
      b.activate(x, activation, gated ? rows_input(b, dtype, 163) : kAbsent);
      add_case(cases,
               rounded_case(text("{}, gated: {}", to_string(activation), gated), dtype, widen), b);
    }
  }
}

void add_sigmoid_gate(Cases& cases, DType dtype) {
  for (const DType gate_dtype : kFloatTypes) {
    for (const auto& [width, gate_width] : {std::pair{37, 37}, {256, 256}, {37, 1}, {256, 1}}) {
      GraphBuilder b;
      const ValueId x = rows_input(b, dtype, width);
      b.sigmoid_gate(x, rows_input(b, gate_dtype, gate_width));
      const std::string name = text("{} by {} {}", width, gate_width, to_string(gate_dtype));
      add_case(cases, rounded_case(name, dtype), b);
    }
  }
}

void add_binary(Cases& cases, DType dtype) {
  for (const BinaryOp::Kind kind : {BinaryOp::Kind::add, BinaryOp::Kind::multiply}) {
    for (const int64_t width : {37, 256}) {
      for (const size_t rank : {0, 1, 2, 3}) {
        for (const bool constant : {false, true}) {
          if (constant && rank == 3) continue;
          Case test = rounded_case(text("kind {}, width {}, b of rank {}, constant: {}",
                                        static_cast<int>(kind), width, rank, constant),
                                   dtype);
          GraphBuilder b;
          const std::vector<Dim> shape{b.symbol("rows"), {3}, {width}};
          const std::vector<Dim> suffix(shape.end() - rank, shape.end());
          const ValueId a = b.input("a", dtype, shape);
          if (constant) {
            b.binary_constant(
                kind, a,
                b.weight(test.weights->add_vectors("b", rank == 2 ? 3 : 1, rank == 0 ? 1 : width)));
          } else {
            b.binary(kind, a, b.input("b", dtype, suffix));
          }
          add_case(cases, std::move(test), b);
        }
      }
    }
  }
}

void add_copies(Cases& cases, DType dtype) {
  GraphBuilder b;
  for (const DType from : kFloatTypes) {
    for (const DType to : kFloatTypes) {
      b.cast(rows_input(b, from, 77), to);
      add_case(cases,
               {.name = text("{} to {}", to_string(from), to_string(to)),
                .steps = steps_at({0, 1, 300})},
               b);
    }
  }

  for (const DType integer : {DType::i64, DType::i32, DType::i8, DType::u8}) {
    const auto count_up = [](std::span<const Tensor> inputs) {
      const Tensor& x = inputs[0];
      for (int64_t i = 0; i < x.count(); ++i)
        store_number(x.data, x.dtype, i, 0.7F * (i % 300 - 150));
    };
    for (const auto& [from, to] :
         {std::pair{integer, DType::f32}, {dtype, integer}, {integer, DType::i32}}) {
      b.cast(rows_input(b, from, 77), to);
      add_case(cases,
               {.name = text("{} to {}", to_string(from), to_string(to)),
                .steps = steps_at({0, 1, 9}, count_up)},
               b);
    }
  }

  for (const DType type : {dtype, DType::f32}) {
    const Dim rows = b.symbol("rows");
    const Dim more = b.symbol("more");
    b.sum({more, {1}});
    const ValueId first = b.input("first", type, {rows, {1}, {24}});
    b.concat({first, b.input("rest", type, {rows, more, {24}})}, 1);
    add_case(cases,
             {.name = "along an inner axis", .steps = {{{3, 5, 6}}, {{2, 0, 1}}, {{0, 2, 3}}}}, b);
  }

  for (const Shape& widths : {Shape{9}, {128, 64, 64}, {5, 1, 33}, Shape(20, 3)}) {
    std::vector<ValueId> parts(widths.size());
    std::ranges::transform(widths, parts.begin(),
                           [&](int64_t width) { return rows_input(b, dtype, width); });
    b.concat(parts);
    add_case(cases, {.name = to_string(widths), .steps = steps_at({0, 1, 70})}, b);
  }

  for (const int64_t width : {1, 51, 2048}) {
    const ValueId x = rows_input(b, dtype, width);
    b.take_rows(x, b.input("rows", DType::i32, {b.symbol("taken")}));
    Case& test = add_case(cases, {.name = text("width {}", width)}, b);
    for (const Sizes& sizes : {Sizes{5, 0}, {0, 2}, {4, 1}, {33, 70}}) {
      test.steps.push_back({sizes, [=](auto inputs) { fill_indices(inputs[1], sizes[0]); }});
    }
  }
}

void add_feed_tokens(Cases& cases) {
  const auto fill = [](std::span<const Tensor> inputs) {
    const auto sampled = static_cast<int32_t>(inputs[1].count());
    for (int32_t i = 0; i < sampled; ++i) ints(inputs[1])[i] = 1000 + i;
    for (int32_t i = 0; i < inputs[0].count(); ++i) {
      ints(inputs[0])[i] = sampled > 0 && i % 3 != 1 ? -1 - i % sampled : i - i % 2;
    }
  };
  GraphBuilder b;
  const ValueId ids = b.input("ids", DType::i32, {b.symbol("tokens")});
  b.feed_tokens(ids, b.input("sampled", DType::i32, {b.symbol("rows")}));
  add_case(cases,
           {.name = "ids and references",
            .steps = {{{0, 3}, fill}, {{5, 0}, fill}, {{1, 1}, fill}, {{2100, 17}, fill}}},
           b);
}

void add_collectives(Cases& cases, DType dtype) {
  const auto steps = steps_at({0, 1, 3, 130});
  GraphBuilder b;
  b.node(AllReduceOp{}, {rows_input(b, dtype, 147)});
  add_case(cases, {.name = "alone", .steps = steps}, b);
  for (const int32_t rank : {0, 2, 3}) {
    const AllGatherOp op{.rank = rank, .ranks = 4, .columns = 1003};
    b.node(op, {rows_input(b, DType::f32, op.width(rank))});
    add_case(cases, {.name = text("rank {} of 4, alone", rank), .steps = steps}, b);
  }
}

void add_embedding(Cases& cases, DType dtype) {
  for (const Encoding& encoding : all_encodings()) {
    for (const int64_t width : {256, 147}) {
      constexpr int64_t kRows = 150;
      Case test = rounded_case(text("{}, width {}", to_string(encoding), width), dtype,
                               [](auto inputs) { fill_indices(inputs[0], kRows + 1); });
      // A kernel may decode as the linear kernels do, with one more rounding.
      if (dtype != DType::f32) test.tolerance = kLinearTolerance;
      GraphBuilder b;
      b.node(EmbeddingOp{.dtype = dtype, .first_id = width == 256 ? 0 : 20},
             {b.input("ids", DType::i32, {b.symbol("rows"), {2}})},
             {b.weight(test.weights->add({"table", 1, kRows, width}, encoding))});
      add_case(cases, std::move(test), b);
    }
  }
}

void add_quantize(Cases& cases) {
  const auto add = [&](QuantizeOp op, DType dtype, const Shape& inner, const Shape& rows) {
    GraphBuilder b;
    std::vector<Dim> shape{b.symbol("rows")};
    for (const int64_t size : inner) shape.push_back({size});
    b.quantize(b.input("x", dtype, shape), op);
    const auto zero_a_block = [](std::span<const Tensor> inputs) {
      if (inputs[0].count() >= 512) std::ranges::fill(floats(inputs[0]).first(300), 0.0F);
    };
    add_case(cases,
             {.name = text("{}, amax {}, {} of {}", to_string(op.format), op.amax, to_string(dtype),
                           to_string(inner)),
              .steps = steps_at(rows, zero_a_block)},
             b);
  };
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::mxfp8, Format::fp8,
                              Format::fp8_channel, Format::fp8_block, Format::int8, Format::int4}) {
    for (const float amax : {0.0F, 2.5F}) {
      add({format, amax}, DType::f32, {}, {0, 1, 17, 5000});
      add({format, amax}, DType::bf16, {3, 2, 300}, {1, 9});
      add({format, amax}, DType::f16, {3, 2, 16, 16}, {5});
    }
  }
  add({Format::nvfp4, 3.0F}, DType::f16, {3, 2, 16, 16}, {11520});
}

void add_rms_norm(Cases& cases, DType dtype) {
  for (const int64_t width : {1, 50, 128, 576, 2048, 16390}) {
    for (const int inputs : {1, 2, 3, 4}) {
      const bool residual = inputs > RmsNormOp::kResidual;
      const bool gain = width != 128;
      Case test = rounded_case(text("width {}, {} inputs", width, inputs), dtype);
      // A kernel may normalise the sum as it was rounded for storing.
      if (residual) test.tolerance *= 2;
      GraphBuilder b;
      b.node(RmsNormOp{.epsilon = width == 50 ? 0.5F : 1e-6F},
             {rows_input(b, dtype, width), residual ? rows_input(b, dtype, width) : kAbsent,
              inputs > RmsNormOp::kExtra ? rows_input(b, dtype, width) : kAbsent,
              inputs > RmsNormOp::kExtraGate ? rows_input(b, DType::f32, 1) : kAbsent},
             {gain ? b.weight(test.weights->add_vectors("gain", 1, width, 1)) : kAbsent});
      add_case(cases, std::move(test), b);
    }
  }
}

void add_layer_norm(Cases& cases, DType dtype) {
  const auto shift = [](std::span<const Tensor> inputs) {
    for (float& x : floats(inputs[0])) x += 1.5F;
  };
  for (const int64_t width : {50, 384, 1024, 1152, 4608, 16390}) {
    for (const int inputs : {1, 2, 3}) {
      Case test =
          rounded_case(text("layer norm, width {}, {} inputs", width, inputs), dtype, shift);
      if (inputs > 1) test.tolerance *= 2;
      if (width > 2000) test.steps = steps_at({1, 5}, shift);
      GraphBuilder b;
      const auto row = [&](const char* name, bool present, float mean) {
        return present ? b.weight(test.weights->add_vectors(name, 1, width, mean)) : kAbsent;
      };
      std::vector<ValueId> terms(inputs);
      for (ValueId& term : terms) term = rows_input(b, dtype, width);
      b.node(RmsNormOp{.epsilon = 1e-5F, .centred = width != 384}, terms,
             {row("gain", width != 50, 1), row("bias", width != 4608, 0),
              row("scale", inputs == 2 && width != 1024, 0.5F)});
      add_case(cases, std::move(test), b);
    }
  }
}

void add_rope(Cases& cases, DType dtype) {
  const auto fill = [](std::span<const Tensor> inputs) {
    for (int32_t i = 0; i < inputs[1].count(); ++i) ints(inputs[1])[i] = (i + 1) * 1009 % 131072;
  };
  for (const bool pairs : {false, true}) {
    for (const auto& [head_size, frequencies] : {std::pair{128, 64}, {72, 36}, {65, 9}}) {
      Case test = rounded_case(
          text("head size {}, {} frequencies, pairs: {}", head_size, frequencies, pairs), dtype,
          fill);
      GraphBuilder b;
      const ValueId x = b.input("x", dtype, {b.symbol("tokens"), {3}, {head_size}});
      b.rope(x, b.input("positions", DType::i32, {b.symbol("tokens")}),
             b.weight(test.weights->add_frequencies("frequencies", frequencies)),
             {.pairs = pairs, .gain = head_size == 128 ? 1 : 1.3F});
      add_case(cases, std::move(test), b);
    }
  }
}

}  // namespace

void add_small_op_cases(Cases& cases, DType dtype) {
  add_activate(cases, dtype);
  add_binary(cases, dtype);
  add_copies(cases, dtype);
  add_feed_tokens(cases);
  add_collectives(cases, dtype);
  add_embedding(cases, dtype);
  add_layer_norm(cases, dtype);
  add_quantize(cases);
  add_rms_norm(cases, dtype);
  add_rope(cases, dtype);
  add_sigmoid_gate(cases, dtype);
}

}  // namespace nybble::test
