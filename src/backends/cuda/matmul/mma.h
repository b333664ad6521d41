#pragma once

#include <cstdint>

namespace nybble::cuda {

// The type in which the tensor cores take both operands. Byte for byte their fragments are laid out
// alike, so the kernels count in 16-bit slots, each of which is one bf16 column or two 8-bit ones.
enum class Mma : uint8_t { bf16, e4m3, int8 };

constexpr int slot_columns(Mma mma) { return mma == Mma::bf16 ? 1 : 2; }

}  // namespace nybble::cuda
