#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <vector>

#include "formats/weight.h"

namespace nybble {

// The largest magnitudes in one stored matrix, for scales that span rows. They are measured on
// demand, a band of kTileRows rows at a time, so the matrix is never held whole, and threads that
// ask together share the work. A NaN in the data comes out as NaN.
class Maxima {
 public:
  // `index` counts through the stack that `matrix` names.
  Maxima(const WeightSource& source, MatrixRef matrix, int64_t index);

  std::span<const float> of_tiles(int64_t row);  // Those of the band that holds the row.
  float of_matrix();

 private:
  struct Band {
    std::mutex mutex;
    std::vector<float> tiles;  // Empty until measured.
  };

  const WeightSource& source_;
  MatrixRef matrix_;
  int64_t index_;
  std::vector<Band> bands_;
  std::atomic<int64_t> next_band_ = 0;
  std::atomic<float> whole_ = -1;
};

}  // namespace nybble
