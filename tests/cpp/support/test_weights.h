#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "formats/random_source.h"

namespace nybble::test {

inline std::span<float> floats(const Tensor& x) { return {x.as<float>(), size_t(x.count())}; }
inline std::span<int32_t> ints(const Tensor& x) { return {x.as<int32_t>(), size_t(x.count())}; }

// Bell-shaped f32 values with a deviation of 1. Quicker than the standard's normal distribution.
inline Tensor random_tensor(const Shape& shape, uint64_t seed) {
  Tensor x = Tensor::empty(DType::f32, shape);
  std::mt19937_64 random(seed);
  for (float& value : floats(x)) {
    const uint64_t bits = random();
    const uint64_t sum =
        (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    value = (static_cast<float>(sum) / 65536 - 2) * 1.732F;
  }
  return x;
}

// Random weights in any encoding, made only when they are read.
class TestWeights final : public WeightSource {
 public:
  // Changes rows that have just been made, the first of which is `first_row`.
  using Edit = std::function<void(Rows& rows, int64_t first_row)>;

  // Values have a deviation near 1 / sqrt(columns). Each quantized row has a scale of its own.
  Weight add(const MatrixRef& matrix, const Encoding& encoding, Edit edit = {}) {
    entries_[matrix.name] = {encoding, std::move(edit)};
    return whole_weight(*this, matrix);
  }

  Weight add_matrix(const std::string& name, int64_t rows, int64_t columns, Format format) {
    return add({.name = name, .rows = rows, .columns = columns}, encoding_of(format));
  }

  // f32 values around `mean`, such as gains and biases.
  Weight add_vectors(const std::string& name, int64_t rows, int64_t columns, float mean = 0) {
    return add({.name = name, .rows = rows, .columns = columns}, {},
               [=](Rows& made, int64_t first_row) {
                 for (int64_t i = 0; i < made.rows; ++i) {
                   const Tensor row =
                       random_tensor({columns}, std::hash<std::string>{}(name) + first_row + i);
                   std::ranges::transform(floats(row), made.codes.as<float>() + i * columns,
                                          [=](float x) { return mean + 0.3F * x; });
                 }
               });
  }

  Weight add_frequencies(const std::string& name, int64_t count) {
    return add({.name = name, .columns = count}, {}, [=](Rows& made, int64_t /*first_row*/) {
      for (int64_t i = 0; i < count; ++i) {
        made.codes.as<float>()[i] = std::pow(1e4F, -static_cast<float>(i) / count);
      }
    });
  }

  // A format with the same element type, which is all that tests need of it.
  Format format(const MatrixRef& matrix) const override {
    Format found = Format::fp32;
    while (encoding_of(found).element != encoding(matrix).element) found = Format(int(found) + 1);
    return found;
  }

  Encoding encoding(const MatrixRef& matrix) const override {
    return entries_.at(matrix.name).encoding;
  }

  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override {
    const Entry& entry = entries_.at(matrix.name);
    const RandomSource random([&](const MatrixRef& /*matrix*/) {
      return RandomSource::Storage{.encoding = entry.encoding};
    });
    Rows rows = random.read(matrix, first_row, count);
    for (int64_t i = 0; i < count && is_quantized(entry.encoding); ++i) {
      rows.row_scales.as<float>()[i] *= 0.6F + static_cast<float>((first_row + i) * 37 % 101) / 125;
    }
    if (entry.edit) entry.edit(rows, first_row);
    return rows;
  }

 private:
  struct Entry {
    Encoding encoding;
    Edit edit;
  };

  std::map<std::string, Entry> entries_;
};

}  // namespace nybble::test
