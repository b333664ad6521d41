#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/dialect.h"
#include "checkpoint/matrix_cache.h"

namespace nybble {

// The matrices in a checkpoint's files. The tensors decide whether one is quantized, and the config
// must agree.
class StoredSource final : public WeightSource {
 public:
  // `dialect` is null if no quantization is declared.
  StoredSource(TensorMap tensors, std::shared_ptr<const Dialect> dialect);

  const TensorMap& tensors() const { return tensors_; }
  // The tensor with the values or codes of what is called `name` when unquantized, or null.
  const StoredTensor* find_values(const std::string& name) const;
  const StoredMatrix& locate(const MatrixRef& matrix) const;
  bool was_located(const std::string& name) const { return located_.knows(name); }

  Format format(const MatrixRef& matrix) const override;
  Encoding encoding(const MatrixRef& matrix) const override;
  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override;

 private:
  StoredMatrix locate_floats(const MatrixRef& matrix, const StoredTensor& values) const;
  StoredMatrix locate_quantized(const MatrixRef& matrix, const StoredTensor& codes) const;

  TensorMap tensors_;
  std::shared_ptr<const Dialect> dialect_;
  mutable MatrixCache<StoredMatrix> located_;
  mutable RecentMatrices recent_;
};

}  // namespace nybble
