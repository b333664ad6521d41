#pragma once

// Encoding activations that are already rounded, for block-scaled products.

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/block_scales.h"
#include "backends/cuda/matmul/narrowing.cuh"
#include "backends/cuda/matmul/plan.h"

namespace nybble::cuda {

constexpr int kEncodeThreads = 256;

// One block per row, and a thread per run of 16 columns. Rows from `rows` on are padding. `Places`
// says where a row's `codes(row, chunk)` and `scale(row, chunk, block)` go. Each row's gain is its
// global scale, or NaN if it holds one.
template <class Pairing, class Places>
__global__ __launch_bounds__(kEncodeThreads) void encode_blocks_kernel(const void* x, int rows,
                                                                       int columns, int stride,
                                                                       float amax, int chunks,
                                                                       Places places,
                                                                       float* gains) {
  constexpr int kBlockRuns = Pairing::kBlockColumns / kRunColumns;
  const int64_t row = blockIdx.x;
  const auto load = [&](int column) {
    return load_octet(x, DType::bf16, row * stride + column, row < rows ? columns - column : 0);
  };
  let_next_kernel_start();
  wait_for_previous_kernel();

  uint32_t bits = 0;
  for (int column = threadIdx.x * kOctet; column < columns; column += blockDim.x * kOctet) {
    bits = max(bits, largest_bits(load(column)));
  }
  const float largest = __uint_as_float(largest_in_block(bits));
  const float global_scale =
      Pairing::kFormat == Format::nvfp4 ? nvfp4_global_scale(amax == 0 ? largest : amax) : 1;
  if (threadIdx.x == 0 && row < rows) {
    gains[row] = isfinite(largest) ? global_scale * Pairing::kGain : NAN;
  }

  // Every lane takes every round, for the sake of the shuffle.
  for (int first = 0; first < chunks * kChunkSteps; first += blockDim.x) {
    const int run = first + threadIdx.x;
    const RawOctet halves[2] = {load(run * kRunColumns), load(run * kRunColumns + kOctet)};
    const uint32_t block_bits =
        reduce_lanes(max(largest_bits(halves[0]), largest_bits(halves[1])), kBlockRuns, Largest{});
    if (run >= chunks * kChunkSteps) break;
    const BlockScale scale = Pairing::scale(__uint_as_float(block_bits), global_scale);
    float values[kRunColumns];
#pragma unroll
    for (int i = 0; i < kRunColumns; ++i) values[i] = halves[i / kOctet].widen().at[i % kOctet];
    auto codes = encode_run<Pairing>(values, scale.step);
    const int place = Pairing::run_place(run % kChunkSteps);
    reinterpret_cast<decltype(codes)*>(places.codes(row, run / kChunkSteps))[place] = codes;
    if (place % kBlockRuns == 0)
      *places.scale(row, run / kChunkSteps, place / kBlockRuns) = scale.byte;
  }
}

template <class Pairing, class Places>
void encode_blocks(const Product& product, const void* x, int rows, int padded_rows, int stride,
                   int chunks, const Places& places, float* gains, Stream stream) {
  const int threads = std::min(round_up(chunks * kChunkSteps, kWarpThreads), kEncodeThreads);
  launch(encode_blocks_kernel<Pairing, Places>, {padded_rows, threads}, stream, x, rows,
         product.columns, stride, product.x_blocks.amax, chunks, places, gains);
}

}  // namespace nybble::cuda
