#pragma once

// Encoders as frameworks spell them, through the public builder.

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "api/plain.h"

namespace nybble::test {

enum class Projections : uint8_t { joint, separate, sequence_first };
enum class Rotary : uint8_t { none, pairs_after_class_token, halves };

struct EncoderStyle {
  Projections projections = Projections::joint;
  Rotary rotary = Rotary::none;
  bool spelled_out = false;  // Attention, the norms and GELU are written with general ops.
  bool layer_scale = false;
  bool joint_gate = false;  // One linear gives the MLP's gate and its up projection.
  bool key_bias = true;     // Of separate projections.
  bool masked = false;
  std::optional<Format> rounding;  // Of each linear's input and each norm's.
  int layers = 1;
  int64_t head_size = 16;
  DType dtype = DType::f32;
};

// Takes x [batch, tokens, width], and with a mask, an i64 [batch, tokens] of ones and zeros.
class Encoder : public ProgramBuilder {
 public:
  static constexpr int64_t kHeads = 2;
  static constexpr int64_t kMostTokens = 50;

  explicit Encoder(const EncoderStyle& style) : style_(style) {
    Expr x = input("x", style.dtype, {batch_, tokens_, width_});
    if (style.masked) {
      const Expr kept =
          reshape(input("mask", DType::i64, {batch_, tokens_}), {batch_, 1, 1, tokens_});
      mask_ = elementwise(Function::where, {kept, 0.0F, -INFINITY});
    }
    for (int layer = 0; layer < style.layers; ++layer) {
      x = add(x, scaled(attend(norm(x))));
      x = add(x, scaled(project(inner(norm(x)), width_)));
    }
    output(norm(x), "y");
  }

 private:
  Tensor random(Shape shape, float deviation = 1) {
    return random_floats(std::move(shape), ++seed_, deviation);
  }
  Expr times(Expr x, float factor) { return elementwise(Function::multiply, {x, factor}); }
  Expr scaled(Expr x) { return style_.layer_scale ? multiply(x, constant(random({width_}))) : x; }
  Expr rounded(Expr x) { return style_.rounding ? quantize(x, *style_.rounding, 8) : x; }

  Expr project(Expr x, int64_t outputs, bool biased = true) {
    const int64_t inputs = shape(x).back().factor;
    return linear(rounded(x),
                  {.up = random({outputs, inputs}, 0.7F / std::sqrt(static_cast<float>(inputs))),
                   .bias = biased ? random({outputs}, 0.1F) : Parameter()});
  }

  Expr norm(Expr x) {
    const Tensor gain = random({width_});
    const Tensor bias = random({width_}, 0.1F);
    if (!style_.spelled_out) return layer_norm(rounded(x), gain, bias);
    const auto centred = [&] {
      return elementwise(Function::subtract, {x, reduce(x, Reduction::mean)});
    };
    const Expr variance = reduce(elementwise(Function::power, {centred(), 2.0F}), Reduction::mean);
    const Expr root = elementwise(Function::sqrt, {elementwise(Function::add, {variance, 1e-5F})});
    const Expr normed = elementwise(Function::divide, {centred(), root});
    return add(multiply(constant(gain), normed), constant(bias));
  }

  Expr gelu(Expr x) {
    if (!style_.spelled_out) return activate(x, Activation::gelu);
    const Expr cubic = add(x, times(elementwise(Function::power, {x, 3.0F}), 0.044715F));
    const Expr tanh = elementwise(Function::tanh, {times(cubic, 0.7978846F)});
    return multiply(times(x, 0.5F), elementwise(Function::add, {1.0F, tanh}));
  }

  Expr inner(Expr x) {
    const Expr y = project(x, 2 * width_);
    if (!style_.joint_gate) return gelu(y);
    return multiply(slice(y, 2, 0, width_), gelu(slice(y, 2, width_, width_)));
  }

  // x is [batch, heads, tokens, size].
  Expr rotate(Expr x) {
    const int64_t size = style_.head_size;
    const auto turn = [&](Expr rows, Expr turned) {
      const auto table = [&](uint32_t seed) {
        return slice(constant(random_floats({kMostTokens, size}, seed, 0.7F)), 0, 0,
                     shape(rows)[2]);
      };
      return add(multiply(rows, table(1)), multiply(turned, table(2)));
    };
    if (style_.rotary == Rotary::none) return x;
    if (style_.rotary == Rotary::halves) {
      return turn(x,
                  concat({times(slice(x, 3, size / 2, size / 2), -1), slice(x, 3, 0, size / 2)}));
    }
    const Expr rest = slice(x, 2, 1, sum({tokens_, -1}));
    const auto column = [&](int64_t first) {
      return reshape(slice(rest, 3, first, size / 2, 2), {-1, 1});
    };
    const Expr turned = reshape(concat({times(column(1), -1), column(0)}), shape(rest));
    return concat({slice(x, 2, 0, 1), turn(rest, turned)}, 2);
  }

  std::vector<Expr> heads_of(Expr x) {
    const int64_t size = style_.head_size;
    const bool flipped = style_.projections == Projections::sequence_first;
    const Expr joint = project(flipped ? permute(x, {1, 0, 2}) : x, 3 * width_);
    std::vector<Expr> heads;
    for (int part = 0; part < 3; ++part) {
      const Expr rows = style_.projections == Projections::separate
                            ? project(x, width_, part != 1 || style_.key_bias)
                            : slice(joint, 2, part * width_, width_);
      heads.push_back(
          flipped ? reshape(permute(reshape(rows, {tokens_, batch_ * kHeads, size}), {1, 0, 2}),
                            {batch_, kHeads, tokens_, size})
                  : permute(reshape(rows, {batch_, tokens_, kHeads, size}), {0, 2, 1, 3}));
    }
    return {rotate(heads[0]), rotate(heads[1]), heads[2]};
  }

  Expr attend(Expr x) {
    const std::vector<Expr> heads = heads_of(x);
    Expr y = attention(heads[0], heads[1], heads[2], {.mask = mask_});
    if (style_.spelled_out) {
      Expr scores = matmul(times(heads[0], 0.5F), permute(heads[1], {0, 1, 3, 2}));
      scores = elementwise(Function::divide, {scores, 2.0F});
      y = matmul(reduce(mask_ ? add(scores, *mask_) : scores, Reduction::softmax), heads[2]);
    }
    if (style_.projections != Projections::sequence_first) {
      return project(reshape(permute(y, {0, 2, 1, 3}), {batch_, tokens_, width_}), width_);
    }
    y = project(reshape(permute(y, {2, 0, 1, 3}), {-1, width_}), width_);
    return permute(reshape(y, {tokens_, batch_, width_}), {1, 0, 2});
  }

  EncoderStyle style_;
  int64_t width_ = kHeads * style_.head_size;
  Size batch_ = symbol("batch");
  Size tokens_ = symbol("tokens", kMostTokens);
  std::optional<Expr> mask_;
  uint32_t seed_ = 100;
};

}  // namespace nybble::test
