#include "conformance/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/scalars.h"
#include "graph/ops/cast.h"

namespace nybble::test {
namespace {

constexpr double kElementSlack = 20;
constexpr int64_t kShortestRow = 16;  // Shorter rows say too little of their own size.

std::string compare_integers(const Tensor& actual, const Tensor& expected) {
  const int64_t size = size_of(actual.dtype);
  const std::span found(actual.as<char>(), actual.bytes());
  const int64_t i =
      (std::ranges::mismatch(found, std::span(expected.as<char>(), found.size())).in1 -
       found.begin()) /
      size;
  if (i == actual.count()) return {};
  return text("element {} is {}, expected {}", i, load_number(actual.data, actual.dtype, i),
              load_number(expected.data, actual.dtype, i));
}

Tensor decode_codes(const Tensor& codes) {
  Tensor values = Tensor::empty(DType::f32, codes.shape);
  std::ranges::transform(std::span(codes.as<uint8_t>(), codes.count()), values.as<float>(),
                         decode_e4m3);
  return values;
}

double sum_of_squares(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += std::isfinite(value) ? value * value : 0;
  return sum;
}

std::string compare_floats(const Case& test, std::span<const float> actual,
                           std::span<const float> expected, int64_t width) {
  double error = 0;
  std::string outlier;
  for (int64_t first = 0; first < std::ssize(expected); first += width) {
    const double row_size =
        std::sqrt(sum_of_squares(expected.subspan(first, width)) / static_cast<double>(width));
    for (int64_t i = first; i < first + width; ++i) {
      if ((test.ignore_nan && std::isnan(expected[i])) || actual[i] == expected[i]) continue;
      const double difference = std::abs(double{actual[i]} - expected[i]);
      error += difference * difference;
      const bool close =
          difference <= kElementSlack * test.tolerance * (row_size + std::abs(expected[i]));
      if (!close && outlier.empty()) {
        outlier = text("; row {}, column {} is {}, expected {}", i / width, i % width, actual[i],
                       expected[i]);
      }
    }
  }
  if (error != 0) error = std::sqrt(error / sum_of_squares(expected));
  if (error <= test.tolerance && outlier.empty()) return {};
  return text("relative error {:.3g}, at most {} allowed{}", error, test.tolerance, outlier);
}

}  // namespace

std::string compare(const Case& test, const Tensor& actual, const Tensor& expected) {
  // Bytes that need not be exact are FP8 codes.
  if (actual.dtype == DType::u8 && test.tolerance != kExact) {
    return compare(test, decode_codes(actual), decode_codes(expected));
  }
  if (!is_float(actual.dtype)) return compare_integers(actual, expected);
  const Tensor wanted = test.tolerance == kExact ? expected.to(actual.dtype) : expected;
  if (test.tolerance == kExact && std::memcmp(actual.data, wanted.data, actual.bytes()) == 0) {
    return {};
  }
  const int64_t width = actual.shape.back() < kShortestRow ? actual.count() : actual.shape.back();
  return compare_floats(test, floats(actual.to(DType::f32)), floats(wanted.to(DType::f32)), width);
}

std::string compare_distances(const Tensor& actual, const Tensor& expected,
                              const Tensor& unquantized) {
  const Tensor exact = unquantized.to(DType::f32);
  const auto distance = [&](const Tensor& values) {
    double sum = 0;
    for (int64_t i = 0; i < exact.count(); ++i) {
      const double wanted = exact.as<float>()[i];
      sum +=
          std::isnan(wanted) ? 0 : std::pow(load_float(values.data, values.dtype, i) - wanted, 2);
    }
    return std::sqrt(sum);
  };
  const double ratio = distance(actual) / distance(expected);
  if (ratio <= 1.25) return {};
  return text("{:.3g} times as far from the unquantized result as the reference is", ratio);
}

}  // namespace nybble::test
