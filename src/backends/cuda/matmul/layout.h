#pragma once

#include "backends/cuda/matmul/mma.h"
#include "runtime/layout.h"

namespace nybble::cuda {

// The layout that decoder.h describes. A gated panel is 8 rows of the gate and the same 8 of up, so
// that one lane holds both factors of an output.
const Layout& fragment_layout(Mma mma);

}  // namespace nybble::cuda
