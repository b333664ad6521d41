#pragma once

// GPTQ-style error compensation. A layer whose weights change by E changes its outputs on the
// calibration inputs X by |X E^T|. So columns are rounded in turn, and those still to come make up
// for the errors so far.

#include <cstdint>
#include <vector>

#include "formats/scale_rule.h"
#include "quantize/matrix.h"

namespace nybble::quantizer {

// What calibration has seen of a layer's input.
struct InputStatistics {
  int64_t tokens = 0;
  float amax = 0;
  Matrix gram;  // X^T X, in the upper triangle. Empty unless it was asked for.

  void add(const Matrix& x, bool with_gram, int threads);
};

class Compensator {
 public:
  Compensator(const ScaleRule& rule, InputStatistics input, int threads);

  // Quantizes up to kTileRows rows, which start a tile. `tensor_amax` is for formats that use one.
  Rows encode(const Matrix& band, float tensor_amax) const;

 private:
  // Columns that share a scale, and their places in `order_`.
  struct Block {
    int64_t group;
    int64_t first;
    int64_t size;
  };

  void choose_order(const std::vector<float>& energies);
  void round_block(const Block& block, float global_scale, Matrix& columns, float* maxima) const;

  ScaleRule rule_;
  std::vector<int64_t> order_;  // The columns, with the first to be rounded last.
  std::vector<Block> blocks_;
  // In that order. A block's square on the diagonal is the Cholesky factor's. To its right stands
  // what each earlier error adds to the block's weights.
  Matrix factor_;
};

}  // namespace nybble::quantizer
