#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "formats/rows.h"
#include "nybble/error.h"
#include "nybble/format.h"

namespace nybble::matrices {

constexpr std::array kQuantizedFormats{Format::nvfp4, Format::mxfp4,       Format::mxfp8,
                                       Format::fp8,   Format::fp8_channel, Format::fp8_block,
                                       Format::int8,  Format::int4};

inline Tensor gaussian(const Shape& shape, unsigned seed = 1, DType dtype = DType::f32) {
  Tensor x = Tensor::empty(DType::f32, shape);
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::generate_n(x.as<float>(), x.count(), [&] { return normal(generator); });
  return x.to(dtype);
}

inline std::vector<float> values_of(const Tensor& x) {
  const Tensor wide = x.to(DType::f32);
  return {wide.as<float>(), wide.as<float>() + wide.count()};
}

inline std::vector<float> values_of(const Rows& rows) {
  std::vector<float> values(rows.rows * rows.columns);
  for (int64_t i = 0; i < rows.rows; ++i) decode_row(rows, i, values.data() + i * rows.columns);
  return values;
}

inline double relative_error(const std::vector<float>& found, const std::vector<float>& expected) {
  if (found.size() != expected.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(double{found[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / norm);
}

// Whether the action throws an error of one line that has all the words.
inline ::testing::AssertionResult refuses(const auto& action,
                                          const std::vector<std::string>& words) {
  try {
    action();
  } catch (const Error& error) {
    const std::string line = error.what();
    const auto has = [&](const std::string& word) { return line.find(word) != std::string::npos; };
    if (std::ranges::all_of(words, has) && !has("\n")) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "the error was: " << line;
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace nybble::matrices
