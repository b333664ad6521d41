// A linear layer on the FP4 tensor cores of sm_100 and its family, through cuBLASLt.
//
// The one packed copy of the weights also serves the few-token kernel, so each call writes them out
// in the library's layout, which a few hundred tokens repay. A last pass applies the rows' factors,
// the bias and the activation. The library cannot mix FP4 with FP8, so MXFP4 is widened to MXFP8.

#include "backends/cuda/matmul/library.h"

#include "backends/cuda/matmul/block_rows.cuh"
#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/targets.h"

namespace nybble::cuda {
namespace {

constexpr int kThreads = 256;

template <class Pairing>
struct SwizzledRows {
  static constexpr int kChunkBytes = kChunkSlots * Pairing::kCodeBits / 8;
  static constexpr int kChunkBlocks = kChunkSlots / Pairing::kBlockColumns;

  ScaledMatrix matrix;
  int chunks;

  NYBBLE_DEVICE std::byte* codes(int64_t row, int chunk) const {
    return matrix.codes + (row * chunks + chunk) * kChunkBytes;
  }
  NYBBLE_DEVICE uint8_t* scale(int64_t row, int chunk, int block) const {
    return matrix.scales + swizzled_scale(row, chunk * kChunkBlocks + block, chunks * kChunkBlocks);
  }
};

// E2M1 in the middle of each byte becomes an E4M3 that is 2^-6 of it once its sign is at the top.
template <class Pairing>
constexpr float kWideningGain = Pairing::kCodeBits == 8 ? 64 : 1;

// A warp takes one chunk of a panel.
template <class Pairing>
__global__ __launch_bounds__(kThreads) void spread_kernel(const __grid_constant__ ProductArgs args,
                                                          SwizzledRows<Pairing> to) {
  const PackedShape& shape = args.product.weights;
  const int panel = blockIdx.x;
  const int chunk = blockIdx.y * (kThreads / kWarpThreads) + warp_index();
  const int lane = lane_index();
  ScaledFragment a[Pairing::kInstructions] = {};
  let_next_kernel_start();
  if (panel < shape.panels && chunk < shape.chunks) {
    Pairing::weights(args.panel(0, panel) + chunk * shape.chunk_bytes, lane, a);
  }
  wait_for_previous_kernel();
  if (chunk >= to.chunks) return;

  const int64_t row = int64_t{panel} * kPanelRows + lane / 4;
#pragma unroll
  for (int step = 0; step < Pairing::kInstructions; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t codes = a[step].codes[i];
      if (Pairing::kCodeBits == 8) codes = (codes & 0x1C1C1C1C) | (codes & 0x20202020) << 2;
      auto* words = reinterpret_cast<uint32_t*>(to.codes(row + i % 2 * 8, chunk));
      words[8 * step + i / 2 * 4 + lane % 4] = codes;
    }
    if (lane % 4 >= 2) continue;
    using Scales = std::conditional_t<Pairing::kInstructions == 1, uint32_t, uint8_t>;
    *reinterpret_cast<Scales*>(to.scale(row + lane % 2 * 8, chunk, step)) = a[step].scales;
  }
}

// What the library computes, for a card that only stands in for one with tensor memory.
template <class Pairing>
__global__ __launch_bounds__(kThreads) void stand_in_kernel(ScaledProduct product) {
  constexpr int kBits = Pairing::kCodeBits;
  const int blocks = product.columns / Pairing::kBlockColumns;
  const auto value = [&](const ScaledMatrix& matrix, int64_t row, int column) {
    const auto byte = uint8_t(matrix.codes[(row * product.columns + column) * kBits / 8]);
    const uint8_t scale =
        matrix.scales[swizzled_scale(row, column / Pairing::kBlockColumns, blocks)];
    return kBits == 8 ? decode_e4m3(byte) * decode_e8m0(scale)
                      : decode_e2m1(byte >> column % 2 * 4 & 15) * decode_e4m3(scale);
  };
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t index = grid_thread();
  float sum = 0;
#pragma unroll 1
  for (int column = 0; column < product.columns; ++column) {
    sum += value(product.weights, index % product.weights.rows, column) *
           value(product.x, index / product.weights.rows, column);
  }
  product.out[index] = encode_bf16(sum);
}

constexpr int kFinishTokens = 16;

// A thread takes what one lane of a main loop would hold, for kFinishTokens tokens.
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ ProductArgs args,
                                                          int tokens, const uint16_t* sums,
                                                          int64_t row_sums, float gain) {
  const int index = blockIdx.y * kThreads + threadIdx.x;
  const int panel = min(index / 8, args.product.weights.panels - 1);
  const int g = index % 8;
  RowTerms terms;
  terms.load(args, 0, panel, g);
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index / 8 != panel) return;

  const int first = blockIdx.x * kFinishTokens;
  float values[kFinishTokens / 2][4];
#pragma unroll
  for (int tile = 0; tile < kFinishTokens / 2; ++tile) {
    const int token = first + 2 * tile;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t at = (token + i % 2) * row_sums + panel * kPanelRows + i / 2 * 8 + g;
      values[tile][i] = decode_bf16(sums[at]);
    }
    terms.apply(values[tile], {args.x_scales[token] * gain, args.x_scales[token + 1] * gain});
  }
  activate_tiles(args.product, values);
#pragma unroll
  for (int tile = 0; tile < kFinishTokens / 2; ++tile) {
    const int token = first + 2 * tile;
    store_tile(args, panel, g, {token < tokens ? token : -1, token + 1 < tokens ? token + 1 : -1},
               values[tile]);
  }
}

bool current_gpu_has_tensor_memory() {
  int device = 0;
  int major = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
        "read the GPU's architecture");
  return has_tensor_memory(10 * major);
}

}  // namespace

void multiply_by_library(ProductArgs args, int tokens, std::byte* workspace, Stream stream) {
  const Product& product = args.product;
  const LibraryWorkspace at(product, tokens);
  const auto matrix = [&](int64_t codes, int64_t scales, int64_t rows) {
    return ScaledMatrix{workspace + codes, reinterpret_cast<uint8_t*>(workspace + scales), rows};
  };
  const ScaledProduct scaled{product.x_blocks.format,
                             matrix(at.weight_codes, at.weight_scales, at.weight_rows),
                             matrix(at.x_codes, at.x_scales, at.x_rows), at.chunks * kChunkSlots,
                             reinterpret_cast<uint16_t*>(workspace + at.sums)};
  auto* gains = reinterpret_cast<float*>(workspace + at.x_gains);
  args.x_scales = gains;

  with_pairing(scaled.format, [&]<class Pairing>(Pairing) {
    encode_blocks<Pairing>(product, args.x, tokens, at.x_rows, product.columns, at.chunks,
                           SwizzledRows<Pairing>{scaled.x, at.chunks}, gains, stream);
    launch(
        spread_kernel<Pairing>,
        {dim3(at.weight_rows / kPanelRows, ceil_div(at.chunks, kThreads / kWarpThreads)), kThreads},
        stream, args, {scaled.weights, at.chunks});
    if (current_gpu_has_tensor_memory()) {
      multiply_with_cublaslt(scaled, workspace + at.scratch, stream);
    } else {
      launch(stand_in_kernel<Pairing>, {dim3(at.x_rows * at.weight_rows / kThreads), kThreads},
             stream, scaled);
    }
    const dim3 grid(ceil_div(tokens, kFinishTokens),
                    ceil_div(product.weights.panels * 8, kThreads));
    launch(finish_kernel, {grid, kThreads}, stream, args, tokens, scaled.out, at.weight_rows,
           kWideningGain<Pairing>);
  });
}

}  // namespace nybble::cuda
