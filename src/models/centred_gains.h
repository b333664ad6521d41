#pragma once

#include <memory>

#include "formats/weight.h"

namespace nybble::models {

// Some families store a norm's gain less 1. The name under which `with_centred_gains` offers the
// gain itself, in f32, since 16 bits would round the sum.
MatrixRef plus_one(MatrixRef stored);

// `source`, and plus_one of each of its matrices.
std::shared_ptr<const WeightSource> with_centred_gains(std::shared_ptr<const WeightSource> source);

}  // namespace nybble::models
