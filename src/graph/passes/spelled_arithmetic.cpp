#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "core/activation.h"
#include "graph/ops/concat.h"
#include "graph/ops/embedding.h"
#include "graph/ops/reduce.h"
#include "graph/passes/passes.h"
#include "graph/passes/rewriter.h"

namespace nybble {
namespace {

// A function of one value is known by what it gives here, however it is spelled. The large points
// show any clamp.
constexpr std::array kProbes{-1e9F, -300.F, -20.F, -6.1F, -3.7F, -2.7F, -2.F, -1.4F, -.9F,
                             -.5F,  -.2F,   -.01F, 0.F,   .01F,  .2F,   .5F,  .9F,   1.4F,
                             2.F,   2.7F,   3.7F,  6.1F,  20.F,  300.F, 1e9F};
using Probed = std::array<float, kProbes.size()>;

// Evaluates a value that depends on just one linear, element by element.
class Prober {
 public:
  explicit Prober(Rewriter& graph) : graph_(graph) {}

  ValueId linear() const { return linear_; }

  std::optional<Probed> evaluate(ValueId value) {
    const Node* node = graph_.producer(value);
    if (node == nullptr || --nodes_left_ < 0) return std::nullopt;
    if (node->is<LinearOp>() && (linear_ == kAbsent || linear_ == value)) {
      linear_ = value;
      return kProbes;
    }
    const bool activates = node->is<ActivateOp>() && node->inputs[ActivateOp::kUp] == kAbsent;
    if (!activates && !node->is<ElementwiseOp>()) return std::nullopt;
    const auto op = node->as<ElementwiseOp>();
    const Activation activation = node->as<ActivateOp>().activation;
    std::array<Probed, 3> x{};
    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      x[i].fill(op.number(i));
      if (node->inputs[i] == kAbsent) continue;
      const std::optional<Probed> operand = evaluate(node->inputs[i]);
      if (!operand) return std::nullopt;
      x[i] = *operand;
    }
    Probed y{};
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] =
          activates ? activate(activation, x[0][i]) : apply(op.function, x[0][i], x[1][i], x[2][i]);
    }
    return y;
  }

 private:
  Rewriter& graph_;
  ValueId linear_ = kAbsent;
  int nodes_left_ = 40;
};

ValueId find_activation(Rewriter& graph, ValueId value) {
  using enum Activation;
  Prober prober(graph);
  const std::optional<Probed> found = prober.evaluate(value);
  if (!found) return kAbsent;
  for (const Activation activation : {silu, gelu, gelu_tanh, quick_gelu, relu, relu2}) {
    // The two GELUs differ by 4e-4, and constants written with five digits by less than this.
    const auto close = [&](float x, float y) {
      const float expected = activate(activation, x);
      return std::abs(y - expected) <= 1e-5F * std::max(1.0F, std::abs(expected));
    };
    if (std::ranges::equal(kProbes, *found, close))
      return graph.activate(prober.linear(), activation);
  }
  return kAbsent;
}

ValueId find_gate(Rewriter& graph, ValueId gated, ValueId up) {
  const Node* gate = graph.producer<ActivateOp>(gated);
  if (gate == nullptr || gate->inputs[ActivateOp::kUp] != kAbsent || !graph.is_private(gated) ||
      up == kAbsent || graph.type(up).shape != graph.type(gated).shape) {
    return kAbsent;
  }
  return graph.activate(gate->inputs[ActivateOp::kX], gate->as<ActivateOp>().activation, up);
}

// What `value` is the mean of, along the last axis.
ValueId mean_of(Rewriter& graph, ValueId value) {
  const Node* node = graph.producer<ReduceOp>(value);
  return node != nullptr && node->as<ReduceOp>().reduction == Reduction::mean ? node->inputs[0]
                                                                              : kAbsent;
}

bool is_square(Rewriter& graph, ValueId value, ValueId x) {
  return graph.with_number(value, Function::power) == std::pair(x, 2.0F) ||
         graph.operands(value, Function::multiply) == std::pair(x, x);
}

// What `factor` is the square root of, or with `inverse`, one over that.
ValueId radicand(Rewriter& graph, ValueId factor, bool inverse) {
  if (const auto root = graph.operands(factor, inverse ? Function::rsqrt : Function::sqrt)) {
    return root->first;
  }
  const auto power = graph.with_number(factor, Function::power);
  return power && power->second == (inverse ? -0.5F : 0.5F) ? power->first : kAbsent;
}

// x over the root of its mean square plus epsilon, where `variance` is that sum.
ValueId find_norm(Rewriter& graph, ValueId x, ValueId variance) {
  const auto sum = graph.with_number(variance, Function::add);
  if (x == kAbsent || !sum || sum->second < 0 || !std::isfinite(sum->second) ||
      !is_square(graph, mean_of(graph, sum->first), x)) {
    return kAbsent;
  }
  const Dim width = graph.type(x).shape.back();
  if (!width.symbols.empty() || width.factor == 0) return kAbsent;
  const auto difference = graph.operands(x, Function::subtract);
  const bool centred = difference && difference->first != kAbsent &&
                       mean_of(graph, difference->second) == difference->first;
  return graph.node(RmsNormOp{.epsilon = sum->second, .centred = centred},
                    {centred ? difference->first : x})[0];
}

// A norm takes a constant as its gain or its bias.
ValueId absorb(Rewriter& graph, ValueId normed, ValueId constant, RmsNormOp::WeightSlot slot) {
  const Node* norm = graph.producer<RmsNormOp>(normed);
  const WeightId weight = graph.constant_suffix(constant, normed);
  if (norm == nullptr || weight == kAbsent || !graph.is_private(normed) ||
      norm->weights[slot] != kAbsent || norm->weights[RmsNormOp::kBias] != kAbsent ||
      product(graph.type(constant).shape) != graph.type(normed).shape.back()) {
    return kAbsent;
  }
  std::vector<WeightId> weights = norm->weights;
  weights[slot] = weight;
  return graph.node(norm->as<RmsNormOp>(), norm->inputs, weights)[0];
}

// Calls match(a, b) and then match(b, a), until one gives a value.
template <class Match>
ValueId in_either_order(const Node& node, const Match& match) {
  const ValueId found = match(node.inputs[0], node.inputs[1]);
  return found != kAbsent ? found : match(node.inputs[1], node.inputs[0]);
}

ValueId recognise(Rewriter& graph, const Node& node) {
  if (!node.is<ElementwiseOp>()) return kAbsent;
  if (const ValueId found = find_activation(graph, node.outputs[0]); found != kAbsent) return found;
  const Function function = node.as<ElementwiseOp>().function;
  if (function == Function::divide) {
    return find_norm(graph, node.inputs[0], radicand(graph, node.inputs[1], false));
  }
  return in_either_order(node, [&](ValueId a, ValueId b) {
    if (function == Function::add) return absorb(graph, a, b, RmsNormOp::kBias);
    if (function != Function::multiply) return kAbsent;
    ValueId found = find_norm(graph, a, radicand(graph, b, true));
    if (found == kAbsent) found = absorb(graph, a, b, RmsNormOp::kGain);
    return found != kAbsent ? found : find_gate(graph, a, b);
  });
}

// Whether a value will be in the compute type in any case, as masks and positions will not.
bool is_activation(Rewriter& graph, ValueId value) {
  const Node* node = graph.producer(graph.root(value));
  if (node != nullptr && (node->is<StridedOp>() || node->is<ConcatOp>())) {
    node = graph.producer(graph.trace(node->inputs.back()).base);
  }
  return node != nullptr &&
         (node->is<LinearOp>() || node->is<RmsNormOp>() || node->is<BinaryOp>() ||
          node->is<EmbeddingOp>() || node->is<ActivateOp>() || node->is<MoeOp>());
}

ValueId make_binary(Rewriter& graph, const Node& node) {
  if (!node.is<ElementwiseOp>()) return kAbsent;
  const Function function = node.as<ElementwiseOp>().function;
  if (function != Function::add && function != Function::multiply) return kAbsent;
  const auto kind = function == Function::add ? BinaryOp::Kind::add : BinaryOp::Kind::multiply;
  return in_either_order(node, [&](ValueId a, ValueId b) {
    if (b == kAbsent || !is_activation(graph, a)) return kAbsent;
    if (const WeightId constant = graph.constant_suffix(b, a); constant != kAbsent) {
      return graph.binary_constant(kind, a, constant);
    }
    return graph.type(a).shape == graph.type(b).shape
               ? graph.binary(kind, node.inputs[0], node.inputs[1])
               : kAbsent;
  });
}

}  // namespace

void recognise_activations_and_norms(Graph& graph) { Rewriter::apply(graph, recognise); }

void recognise_residuals(Graph& graph) { Rewriter::apply(graph, make_binary); }

}  // namespace nybble
