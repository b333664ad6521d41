#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "formats/encoding.h"
#include "formats/rows.h"

namespace nybble {

// A stored matrix, or a stack of them, seen as [matrices * rows, columns] with one row per output.
struct MatrixRef {
  std::string name;  // The tensor that holds it when unquantized: "lm_head.weight", "x.bias".
  int64_t matrices = 1;
  int64_t rows = 1;
  int64_t columns = 0;
  bool transposed = false;  // Stored as [matrices, columns, rows] when unquantized.

  bool operator==(const MatrixRef&) const = default;
};

// Where matrices come from: a checkpoint, arrays in memory, or a random generator.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Reads no data. Throws if the matrix is missing, has another shape or contradicts its config.
  virtual Format format(const MatrixRef& matrix) const = 0;
  virtual Encoding encoding(const MatrixRef& matrix) const = 0;

  // Callable from several threads. Pages of a mapped file are released with the result.
  virtual Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const = 0;
};

// Rows first_row, first_row + row_step, ... of a stored matrix, from `first_column` on.
struct WeightSlice {
  MatrixRef matrix;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t row_step = 1;
  int64_t first_column = 0;  // A multiple of the weight's group.

  bool operator==(const WeightSlice&) const = default;
};

// A lazy weight of shape [matrices, rows, columns]: its slices, joined along rows, give the rows of
// the first matrix, then of the second. A vector is one row.
struct Weight {
  std::string name;
  int64_t matrices = 1;
  int64_t rows = 1;
  int64_t columns = 0;
  Format format = Format::fp32;
  // A slice stored in another encoding is converted as it is read: quantized to `format` with the
  // scales of its whole stored matrix, or widened to a float type. Groups with f32 scales may be
  // smaller than the stored ones, or than the format's, whose scales are then repeated.
  Encoding encoding;
  std::vector<WeightSlice> slices;
  bool search_scales = false;  // If it is quantized as it is read.

  bool operator==(const Weight&) const = default;
};

constexpr int32_t kFinestFloatGroup = 32;

// All of a stored matrix, in the format that it is stored in.
Weight whole_weight(const WeightSource& source, const MatrixRef& matrix);

// Reads lazy weights. Callable from several threads.
class WeightReader {
 public:
  explicit WeightReader(std::shared_ptr<const WeightSource> source);
  ~WeightReader();

  // Rows count through the stack: matrix m starts at row m * weight.rows.
  Rows read(const Weight& weight, int64_t first_row, int64_t count) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nybble
