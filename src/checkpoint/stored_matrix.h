#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/scheme.h"
#include "formats/weight.h"

namespace nybble {

// How codes lie in their tensor.
enum class Packing : uint8_t {
  rows,         // As in Rows.
  offset_rows,  // Integers plus half their range, in rows of whole 32-bit words.
  transposed,   // [matrices, packed columns, rows]; the scales are transposed too.
  row_pairs,    // [rows / 2, columns], with the even row in the low nibble.
};

// Where the parts of a matrix are in a checkpoint, their types and shapes checked. A dialect fills
// this in, and one reader serves them all.
struct StoredMatrix {
  MatrixRef matrix;
  Scheme scheme;
  Packing packing = Packing::rows;
  const StoredTensor* codes = nullptr;
  const StoredTensor* scales = nullptr;       // One per tile of the scheme.
  const StoredTensor* zero_points = nullptr;  // Like offset_rows, but packed along the rows.
  std::vector<float> tensor_scales;           // None, one, or one per matrix.
  std::string input_scale;                    // Its name; it may be missing.
  bool input_scale_divides = false;

  // Scales per matrix, along each axis.
  int64_t scale_rows() const;
  int64_t scale_columns() const;
};

// Every row of a transposed matrix touches all its pages, so the latest matrices stay mapped.
class RecentMatrices {
 public:
  Tensor elements(const StoredTensor& tensor, int64_t first, int64_t count);

 private:
  struct Entry {
    const StoredTensor* tensor;
    int64_t first;
    Tensor data;
  };

  std::mutex mutex_;
  std::deque<Entry> entries_;
  int64_t bytes_ = 0;
};

// Refuses NaN and infinity by the name of the tensor that holds them.
Rows read_rows(const StoredMatrix& stored, int64_t first_row, int64_t count,
               RecentMatrices& recent);

}  // namespace nybble
