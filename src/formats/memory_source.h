#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "formats/weight.h"
#include "nybble/format.h"

namespace nybble {

// Named host arrays, which it shares with the caller. Names that it lacks go to `fallback`, so that
// computed constants can lie over a checkpoint.
class MemorySource final : public WeightSource {
 public:
  explicit MemorySource(std::shared_ptr<const WeightSource> fallback = nullptr);

  // Each returns the whole array as a weight: the last axis gives its columns, the one before its
  // rows, and any others its matrices. Not to be called while another thread reads.
  Weight add(const std::string& name, const Tensor& floats);
  Weight add(const std::string& name, const QuantizedTensor& quantized);

  Format format(const MatrixRef& matrix) const override;
  Encoding encoding(const MatrixRef& matrix) const override;
  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override;

 private:
  using Array = std::variant<Tensor, QuantizedTensor>;
  Weight insert(const std::string& name, const Shape& shape, Array array);
  const Array* find(const MatrixRef& matrix) const;  // Null if it is the fallback's.

  std::shared_ptr<const WeightSource> fallback_;
  std::map<std::string, Array> arrays_;
};

}  // namespace nybble
