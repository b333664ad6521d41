#include "bench/reference.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numbers>
#include <numeric>

namespace nybble::bench {
namespace {

using Vector = std::vector<double>;

Vector project(const Parameter& weight, const Parameter& bias, int expert, const Vector& x) {
  const Tensor matrix = weight.matrix(expert);
  const int64_t rows = matrix.shape[0];
  Vector y(rows);
  if (bias) std::copy_n(bias.matrix().as<float>() + expert * rows, rows, y.begin());
  for (int64_t row = 0; row < rows; ++row) {
    y[row] += std::transform_reduce(x.begin(), x.end(), matrix.as<float>() + row * x.size(), 0.0);
  }
  return y;
}

double activate(Activation activation, double x, double up) {
  switch (activation) {
    case Activation::none:
      return up * x;
    case Activation::silu:
      return up * x / (1 + std::exp(-x));
    case Activation::gelu:
      return up * x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return up * x * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2;
    case Activation::relu2:
      return up * std::pow(std::max(x, 0.0), 2);
    case Activation::quick_gelu:
      return up * x / (1 + std::exp(-1.702 * x));
    case Activation::relu:
      return up * std::max(x, 0.0);
    case Activation::clamped_swiglu:
      x = std::min(x, 7.0);
      return (std::clamp(up, -7.0, 7.0) + 1) * x / (1 + std::exp(-1.702 * x));
  }
  return NAN;
}

Vector first_product(const MoeParameters& weights, int expert, const Vector& x) {
  Vector inner = project(weights.up, weights.up_bias, expert, x);
  if (weights.gate) {
    const Vector gate = project(weights.gate, weights.gate_bias, expert, x);
    for (size_t i = 0; i < inner.size(); ++i) {
      inner[i] = activate(weights.activation, gate[i], inner[i]);
    }
  } else {
    for (double& value : inner) value = activate(weights.activation, value, 1);
  }
  return inner;
}

}  // namespace

std::vector<int> chosen_experts(std::span<const float> logits, int top_k) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + top_k, [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  order.resize(top_k);
  return order;
}

std::vector<double> reference_output(const MoeParameters& weights, std::span<const float> x,
                                     std::span<const float> logits) {
  constexpr size_t kExpertsAtOnce = 8;  // Each holds a dequantized matrix.
  const Vector input(x.begin(), x.end());
  if (logits.empty()) return first_product(weights, 0, input);
  const std::vector<int> experts = chosen_experts(logits, weights.top_k);
  double total = 0;
  for (const int expert : experts) total += std::exp(logits[expert]);

  Vector y(x.size());
  for (size_t first = 0; first < experts.size(); first += kExpertsAtOnce) {
    std::vector<std::future<Vector>> outputs(std::min(kExpertsAtOnce, experts.size() - first));
    for (size_t i = 0; i < outputs.size(); ++i) {
      outputs[i] = std::async(std::launch::async, [&, expert = experts[first + i]] {
        return project(weights.down, weights.down_bias, expert,
                       first_product(weights, expert, input));
      });
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const double share = std::exp(logits[experts[first + i]]) / total;
      const Vector output = outputs[i].get();
      for (size_t column = 0; column < y.size(); ++column) y[column] += share * output[column];
    }
  }
  return y;
}

}  // namespace nybble::bench
