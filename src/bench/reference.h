#pragma once

// What a layer should give, computed plainly and apart from the library's own ops.

#include <span>
#include <vector>

#include "nybble/program.h"

namespace nybble::bench {

// The indices of the `top_k` largest logits, the largest first.
std::vector<int> chosen_experts(std::span<const float> logits, int top_k);

// One token's output on the dequantized weights, with a softmax over the chosen experts. Without
// logits, that of the linear layer that `up` and `gate` make.
std::vector<double> reference_output(const MoeParameters& weights, std::span<const float> x,
                                     std::span<const float> logits);

}  // namespace nybble::bench
