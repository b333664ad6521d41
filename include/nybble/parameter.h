#pragma once

#include <cstdint>
#include <memory>

#include "nybble/export.h"
#include "nybble/format.h"
#include "nybble/tensor.h"

namespace nybble {

class WeightSource;

// A weight of a program: a vector [K], a matrix [N, K] or a stack of matrices [E, N, K]. It is read
// when the program first runs on a device, so it shares the array that it was made from.
class NYBBLE_API Parameter {
 public:
  Parameter() = default;            // Absent, as is one made from an array without elements.
  Parameter(const Tensor& floats);  // NOLINT(google-explicit-constructor)
  Parameter(const QuantizedTensor& values);  // NOLINT(google-explicit-constructor)
  // Values of about 1 / sqrt(K), made as they are packed and never held on the host.
  static Parameter random(Format format, Shape shape, uint64_t seed);

  explicit operator bool() const { return source_ != nullptr; }
  Format format() const { return format_; }
  const Shape& shape() const { return shape_; }
  // The codes and scales of one matrix, without padding.
  int64_t matrix_bytes() const;
  // The values of one matrix, as f32 [N, K].
  Tensor matrix(int64_t index = 0) const;

  // For the library's own use.
  const std::shared_ptr<const WeightSource>& source() const { return source_; }

 private:
  std::shared_ptr<const WeightSource> source_;
  Format format_ = Format::fp32;
  Shape shape_;
};

}  // namespace nybble
