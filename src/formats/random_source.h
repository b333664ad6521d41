#pragma once

#include <cstdint>
#include <functional>

#include "formats/weight.h"

namespace nybble {

// Weights that are generated as codes and scales, at the speed of memory. A value depends only on
// the seed, the encoding, the matrix's name and width, and its place.
//
// Matrices have zero mean and a deviation near 1 / sqrt(columns), so layers keep their input's
// magnitude. A vector with "norm" in its name is all ones, and anything named "...bias" is small.
class RandomSource final : public WeightSource {
 public:
  struct Storage {
    Format format = Format::bf16;
    Encoding encoding = encoding_of(format);
  };

  // `storage` is called for every read, from several threads.
  explicit RandomSource(std::function<Storage(const MatrixRef&)> storage, uint64_t seed = 0);

  Format format(const MatrixRef& matrix) const override { return storage_(matrix).format; }
  Encoding encoding(const MatrixRef& matrix) const override { return storage_(matrix).encoding; }
  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override;

 private:
  std::function<Storage(const MatrixRef&)> storage_;
  uint64_t seed_;
};

}  // namespace nybble
