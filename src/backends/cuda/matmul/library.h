#pragma once

// The workspace of a linear layer whose product is cuBLASLt's.

#include <utility>

#include "backends/cuda/matmul/cublaslt.h"
#include "backends/cuda/matmul/plan.h"
#include "formats/descriptor.h"

namespace nybble::cuda {

// Every size is padded to a multiple of 128, as the tiles of scales are. The rest are offsets.
struct LibraryWorkspace {
  int64_t x_rows, weight_rows;
  int chunks;
  int64_t x_codes, x_scales, x_gains, weight_codes, weight_scales, sums, scratch;
  int64_t bytes = 0;

  LibraryWorkspace(const Product& product, int tokens)
      : x_rows(round_up(tokens, 128)),
        weight_rows(round_up(product.weights.panels * kPanelRows, 128)),
        chunks(round_up(product.weights.chunks, 2)) {
    const Encoding encoding = describe(product.x_blocks.format).encoding;
    const int64_t code_bytes =
        int64_t{chunks} * (block_record_bytes(product.x_blocks.format) - kPieceBytes);
    const int64_t scale_bytes = chunks * kChunkSlots / encoding.group;
    const auto take = [&](int64_t size) {
      return std::exchange(bytes, bytes + round_up(size, 256));
    };
    x_codes = take(x_rows * code_bytes);
    x_scales = take(x_rows * scale_bytes);
    x_gains = take(x_rows * 4);
    weight_codes = take(weight_rows * code_bytes);
    weight_scales = take(weight_rows * scale_bytes);
    sums = take(x_rows * weight_rows * 2);
    scratch = take(kCublasLtScratchBytes);
  }
};

}  // namespace nybble::cuda
