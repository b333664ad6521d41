#include <algorithm>
#include <cmath>

#include "conformance/case.h"
#include "core/error.h"

namespace nybble::test {
namespace {

struct Spec {
  std::string name;
  Encoding encoding = encoding_of(Format::nvfp4);
  Encoding down_encoding = encoding;
  int64_t experts = 8;
  int64_t held = experts;
  int64_t hidden = 192;
  int64_t width = 160;
  MoeOp op{.top_k = 2};
  bool gate = true;
  bool biases = false;
  bool choice_bias = false;
  float up_scale = 1;
  float gate_scale = 1;
  std::vector<Step> steps = steps_at({1, 4, 70});
};

Case& add(Cases& cases, DType dtype, const Spec& spec) {
  Case test{.name = text("{}, top {} of {} experts of {} x {}, {}", to_string(spec.encoding),
                         spec.op.top_k, spec.experts, spec.width, spec.hidden, spec.name),
            .tolerance = kMoeTolerance,
            .steps = spec.steps};
  GraphBuilder b;
  const auto first = [&](const char* name, float scale) {
    return b.weight(test.weights->add({name, spec.held, spec.width, spec.hidden}, spec.encoding,
                                      scale_rows(scale)));
  };
  const auto bias = [&](const char* name, int64_t width) {
    return spec.biases ? b.weight(test.weights->add_vectors(name, spec.held, width)) : kAbsent;
  };
  const ValueId x = b.input("x", dtype, {b.symbol("tokens"), {spec.hidden}});
  b.moe(x, b.input("router", DType::f32, {b.symbol("tokens"), {spec.experts}}),
        {.up = first("up", spec.up_scale),
         .gate = spec.gate ? first("gate", spec.gate_scale) : kAbsent,
         .up_bias = bias("up_bias", spec.width),
         .gate_bias = spec.gate ? bias("gate_bias", spec.width) : kAbsent,
         .down = b.weight(
             test.weights->add({"down", spec.held, spec.hidden, spec.width}, spec.down_encoding)),
         .down_bias = bias("down_bias", spec.hidden),
         .choice_bias = spec.choice_bias
                            ? b.weight(test.weights->add_vectors("choice_bias", 1, spec.experts))
                            : kAbsent},
        spec.op);
  return add_case(cases, std::move(test), b);
}

// Steps whose router logits are change(row, expert, logit).
template <class Change>
std::vector<Step> steps_with_logits(const std::vector<int64_t>& tokens, Change change) {
  return steps_at(tokens, [=](std::span<const Tensor> inputs) {
    const Tensor& logits = inputs[MoeOp::kRouterLogits];
    for (int64_t i = 0; i < logits.count(); ++i) {
      floats(logits)[i] = change(i / logits.shape[1], i % logits.shape[1], floats(logits)[i]);
    }
  });
}

void add_encodings(Cases& cases, DType dtype) {
  for (const Encoding& encoding : all_encodings()) {
    add(cases, dtype, {.name = "gated", .encoding = encoding, .steps = steps_at(token_counts())});
    add(cases, dtype,
        {.name = "ungated, biases",
         .encoding = encoding,
         .experts = 5,
         .hidden = 150,
         .width = 75,
         .op = {.activation = Activation::relu2, .top_k = 3},
         .gate = false,
         .biases = true});
  }
  for (const Format down : {Format::bf16, Format::fp8, Format::mxfp4, Format::int4}) {
    add(cases, dtype,
        {.name = text("down in {}", to_string(down)), .down_encoding = encoding_of(down)});
  }
  add(cases, dtype,
      {.name = "down in nvfp4",
       .encoding = encoding_of(Format::fp8),
       .down_encoding = encoding_of(Format::nvfp4)});
  add(cases, dtype, {.name = "gate and up with different global scales", .up_scale = 0.467F});
}

void add_activations(Cases& cases, DType dtype) {
  for (const Activation activation : {Activation::none, Activation::silu, Activation::gelu,
                                      Activation::gelu_tanh, Activation::relu2}) {
    for (const bool gate : {false, true}) {
      add(cases, dtype,
          {.name = text("{}, {}", to_string(activation), gate ? "gated" : "ungated"),
           .op = {.activation = activation, .top_k = 2},
           .gate = gate,
           .biases = gate});
    }
  }
  add(cases, dtype,
      {.name = "clamped_swiglu, biases",
       .op = {.activation = Activation::clamped_swiglu, .top_k = 4},
       .biases = true,
       .up_scale = 6,
       .gate_scale = 6});
}

void add_routing(Cases& cases, DType dtype) {
  for (const Routing routing : {Routing::softmax_of_chosen, Routing::softmax_of_all,
                                Routing::sigmoid, Routing::sigmoid_renormalized}) {
    const auto add_rule = [&](const char* what, int32_t top_k, std::vector<Step> steps) -> Case& {
      return add(cases, dtype,
                 {.name = text("routing {}, {}", static_cast<int>(routing), what),
                  .experts = 12,
                  .hidden = 64,
                  .width = 48,
                  .op = {.routing = routing, .top_k = top_k},
                  .biases = true,
                  .steps = std::move(steps)});
    };
    const auto with = [](auto change) { return steps_with_logits({1, 8, 200}, change); };
    add_rule("one expert", 1, steps_at({1, 8, 200}));
    add_rule("every expert", 12, steps_at({1, 8, 200}));
    add_rule("ties", 3, with([](auto, auto, float logit) { return std::round(logit); }));
    const float shift = routing < Routing::sigmoid ? -1000 : 1000;
    add_rule("large logits", 3, with([=](auto, auto, float logit) { return logit + shift; }));
    add_rule("a favourite expert", 2,
             with([](auto, auto expert, float logit) { return expert == 7 ? 3 : logit; }));
    add_rule("some NaN logits", 3, with([](auto row, auto expert, float logit) {
               return (row + expert) % 3 == 0 ? NAN : logit;
             }));
    add_rule("rows of NaN logits", 3,
             with([](auto row, auto, float logit) { return row % 8 >= 5 ? NAN : logit; }))
        .ignore_nan = true;
  }
  add(cases, dtype,
      {.name = "rows of NaN among real ones",
       .steps = steps_at({8, 70},
                         [](auto inputs) {
                           for (const Tensor& input : inputs) {
                             std::ranges::fill(floats(input).last(3 * input.shape[1]), NAN);
                           }
                         })})
      .ignore_nan = true;
}

// The routers of published models, and every routing with groups and a choice bias.
void add_routers(Cases& cases, DType dtype) {
  const auto add_router = [&](const char* name, int64_t experts, bool choice_bias, const MoeOp& op,
                              const decltype(Step::edit)& edit = {}) -> Case& {
    return add(cases, dtype,
               {.name = text("routing {}, {}", static_cast<int>(op.routing), name),
                .experts = experts,
                .hidden = 64,
                .width = 48,
                .op = op,
                .biases = true,
                .choice_bias = choice_bias,
                .steps = steps_at({1, 4, 200}, edit)});
  };
  const MoeOp grouped{.routing = Routing::sigmoid_renormalized,
                      .top_k = 8,
                      .groups = 8,
                      .top_groups = 4,
                      .scale = 2.5F};
  add_router("a choice bias and a scale", 128, true,
             {.routing = Routing::sigmoid_renormalized, .top_k = 6, .scale = 2.5F});
  add_router("groups ranked by two", 256, true, grouped);
  add_router("groups with ties", 64, false, grouped, [](auto inputs) {
    for (float& logit : floats(inputs[MoeOp::kRouterLogits])) logit = logit > 0 ? 0 : -1;
  });
  add_router("groups and rows of NaN", 64, true, grouped, [](auto inputs) {
    std::ranges::fill(floats(inputs[MoeOp::kRouterLogits]).last(64), NAN);
  }).ignore_nan = true;
  add_router("groups ranked by one", 160, false,
             {.routing = Routing::softmax_of_all,
              .top_k = 6,
              .groups = 8,
              .top_groups = 3,
              .keys_per_group = 1,
              .scale = 16});
  add_router("weighed inputs", 16, false, {.routing = Routing::sigmoid, .weigh_inputs = true});
  add_router("weighed inputs", 16, false, {.top_k = 3, .scale = 1.5F, .weigh_inputs = true});
  for (const Routing routing : {Routing::softmax_of_chosen, Routing::sigmoid}) {
    add_router("every expert of the best groups", 15, true,
               {.routing = routing, .top_k = 6, .groups = 5, .top_groups = 2});
  }
}

// Each token picks one column of a bf16 matrix, so that every device has the same values to round.
void add_inner_rounding(Cases& cases, DType dtype) {
  const auto one_hot = [](std::span<const Tensor> inputs) {
    const Tensor& x = inputs[MoeOp::kX];
    for (int64_t i = 0; i < x.count(); ++i) {
      floats(x)[i] = i % x.shape[1] == i / x.shape[1] ? 1 : 0;
    }
  };
  for (const QuantizeOp inner : {QuantizeOp{Format::nvfp4},
                                 {Format::nvfp4, 0.1F},
                                 {Format::mxfp4},
                                 {Format::mxfp8},
                                 {Format::fp8, 0.1F},
                                 {Format::fp8_channel},
                                 {Format::fp8_block},
                                 {Format::int8, 0.1F}}) {
    add(cases, dtype,
        {.name = text("rounded to {} with amax {}", to_string(inner.format), inner.amax),
         .encoding = encoding_of(Format::bf16),
         .down_encoding = encoding_of(inner.format == Format::nvfp4   ? Format::nvfp4
                                      : inner.format == Format::mxfp8 ? Format::mxfp4
                                                                      : Format::fp8),
         .width = 150,
         .op = {.activation = Activation::none,
                .top_k = 2,
                .inner_format = inner.format,
                .inner_amax = inner.amax},
         .gate = false,
         .steps = steps_at({1, 4, 70}, one_hot)});
  }
}

void add_rounded_inputs(Cases& cases, DType dtype) {
  for (const QuantizeOp x : {QuantizeOp{Format::nvfp4, 4}, {Format::mxfp8}}) {
    add(cases, dtype,
        {.name = text("x rounded to {}", to_string(x.format)),
         .encoding = encoding_of(x.format == Format::nvfp4 ? Format::nvfp4 : Format::mxfp4),
         .op = {.top_k = 2, .x_format = x.format, .x_amax = x.amax},
         .steps = steps_at({1, 40, 300}, rounded_input(x))});
  }
}

void add_sizes(Cases& cases, DType dtype) {
  add(cases, dtype,
      {.name = "ungated squared ReLU at full width",
       .encoding = encoding_of(Format::int8),
       .experts = 7,
       .hidden = 2688,
       .width = 1856,
       .op = {.activation = Activation::relu2, .top_k = 6},
       .gate = false,
       .steps = steps_at({1, 18})});
  add(cases, dtype,
      {.name = "mostly idle",
       .experts = 256,
       .hidden = 128,
       .width = 64,
       .op = {.top_k = 8},
       .steps = steps_at({0, 1, 4, 32, 600})});
  add(cases, dtype,
      {.name = "a layer's widths",
       .experts = 10,
       .hidden = 2048,
       .width = 768,
       .op = {.top_k = 8},
       .steps = steps_at({1, 4, 20})});
}

// With one expert of 64, most steps choose none that is held.
void add_shares(Cases& cases, DType dtype) {
  for (const auto& [first, held] : {std::pair{0, 16}, {37, 1}, {40, 24}}) {
    for (const bool weigh_inputs : {false, true}) {
      MoeOp op{.top_k = 4, .weigh_inputs = weigh_inputs};
      op.is_share = true;
      op.first_expert = first;
      add(cases, dtype,
          {.name =
               text("{} held from {} on{}", held, first, weigh_inputs ? ", weighed inputs" : ""),
           .experts = 64,
           .held = held,
           .width = 64,
           .op = op,
           .biases = true,
           .choice_bias = !weigh_inputs});
    }
  }
}

}  // namespace

void add_moe_cases(Cases& cases, DType dtype) {
  add_encodings(cases, dtype);
  add_activations(cases, dtype);
  add_routing(cases, dtype);
  add_routers(cases, dtype);
  add_inner_rounding(cases, dtype);
  add_rounded_inputs(cases, dtype);
  add_sizes(cases, dtype);
  add_shares(cases, dtype);
}

}  // namespace nybble::test
