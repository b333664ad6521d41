#pragma once

// Fits a product's launch to its load and to a device, and estimates its time.

#include <algorithm>
#include <string>

#include "backends/cuda/matmul/plan.h"
#include "runtime/device.h"

namespace nybble::cuda {

// The tokens that a product meets.
struct Load {
  int tokens = 1;
  int top_k = 0;  // 0 for a linear layer.
  int experts = 1;
  bool row_per_pair = false;  // The input has a row for each choice of an expert, not each token.

  bool routed() const { return top_k > 0; }
  int pairs() const { return tokens * std::max(top_k, 1); }
};

struct Fit {
  double microseconds = 0;
  double waves = 1;     // Tiles per thread block.
  double stall = 0;     // The part of the time in which memory waits for the products.
  std::string refusal;  // Why there is no launch, if not empty.
};

// Each fills in the launch fields of `product`.
Fit fit_stream(Product& product, const Load& load, const Device& device);
Fit fit_tiled(Product& product, const Load& load, const Device& device);
Fit fit_portable(Product& product, const Load& load, const Device& device);
Fit fit_scaled(Product& product, const Load& load, const Device& device);
Fit fit_library(Product& product, const Load& load, const Device& device);

// The microseconds saved if the second product starts on each tile that the first has finished.
double overlap_gain(const Fit& first);

// Settles the ring that fit_stream left at its smallest, and the block's shared memory. Returns
// whether that leaves one place on each multiprocessor, as `follows_large` says of the launch
// before.
bool size_rings(Product& product, bool follows_large, const Device& device);

}  // namespace nybble::cuda
