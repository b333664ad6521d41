#pragma once

#include <string_view>

#include "formats/weight.h"
#include "quantize/compensation.h"

namespace nybble::quantizer {

// Refuses NaN and infinity, by the tensor's name. Gives the largest magnitude.
float finite_amax(const Rows& rows, std::string_view name);

struct EncodedMatrix {
  Rows rows;
  double squared_error = 0;
  double squared_norm = 0;
};

// Quantizes matrices of floats, a band of rows at a time.
struct MatrixEncoder {
  const WeightReader& reader;
  ScaleRule rule;
  int threads;

  // 0 if the format has no scale that spans a matrix.
  float tensor_amax(const Weight& weight) const;
  // `compensator` may be null.
  EncodedMatrix encode(const Weight& weight, float tensor_amax,
                       const Compensator* compensator) const;
};

}  // namespace nybble::quantizer
