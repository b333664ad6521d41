#pragma once

// Plain arithmetic on host tensors, through the public interface alone.

#include <cmath>
#include <random>
#include <utility>

#include "nybble/nybble.h"

namespace nybble::test {

// Normal values that bf16 and fp16 both hold, so that the type of an input changes nothing.
inline Tensor random_floats(Shape shape, uint32_t seed, float deviation = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  Tensor x = Tensor::empty(DType::f32, std::move(shape));
  for (int64_t i = 0; i < x.count(); ++i) x.as<float>()[i] = normal(random);
  return x.to(DType::bf16).to(DType::f16).to(DType::f32);
}

// x [..., K] times the transpose of w [N, K], plus a bias [N] if there is one.
inline Tensor times_transposed(const Tensor& x, const Tensor& w, const float* bias = nullptr) {
  const int64_t outputs = w.shape[0];
  const int64_t inputs = w.shape[1];
  Shape shape = x.shape;
  shape.back() = outputs;
  Tensor y = Tensor::empty(DType::f32, shape);
  for (int64_t i = 0; i < y.count(); ++i) {
    const float* row = x.as<float>() + i / outputs * inputs;
    const float* weights = w.as<float>() + i % outputs * inputs;
    double sum = bias == nullptr ? 0 : bias[i % outputs];
    for (int64_t k = 0; k < inputs; ++k) sum += double{row[k]} * weights[k];
    y.as<float>()[i] = static_cast<float>(sum);
  }
  return y;
}

// Relative L2 error; infinite if the shapes differ.
inline double error_of(const Tensor& found, const Tensor& expected, void* stream = nullptr) {
  if (found.shape != expected.shape) return INFINITY;
  const Tensor values = to_host(found, stream).to(DType::f32);
  double error = 0;
  double norm = 1e-30;
  for (int64_t i = 0; i < expected.count(); ++i) {
    error += std::pow(values.as<float>()[i] - expected.as<float>()[i], 2);
    norm += std::pow(expected.as<float>()[i], 2);
  }
  return std::sqrt(error / norm);
}

constexpr double kLinearTolerance = 5e-3;
constexpr double kMoeTolerance = 8e-3;

}  // namespace nybble::test
