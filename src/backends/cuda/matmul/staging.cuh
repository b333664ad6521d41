#pragma once

// How the few-token kernel brings activations into shared memory. Every block does this for itself,
// which for a few rows is quicker than a launch that normalises or quantizes them once.

#include "backends/cuda/matmul/kernels.cuh"
#include "backends/cuda/matmul/narrowing.cuh"
#include "backends/cuda/warp.cuh"

namespace nybble::cuda {

// Rows of bf16, padded with zeros. A thread has the same pieces in every step, so only sums over a
// row need a barrier.
//
// `for_each_row(visit)` calls visit(place, row) for each row of x that is wanted, and its place.
class StagedRows {
 public:
  // One number per place and warp.
  using Partials = uint32_t[2 * kStreamMaxTokens][kStreamWarps];

  NYBBLE_DEVICE StagedRows(uint32_t memory, const PackedShape& shape)
      : memory_(memory), row_bytes_(staged_row_bytes(shape)) {}

  NYBBLE_DEVICE uint32_t address(int place) const { return memory_ + place * row_bytes_; }

  // Codes land where `narrow` would leave them.
  template <class ForEachRow>
  NYBBLE_DEVICE void start_copying(const ProductArgs& args, const ForEachRow& for_each_row,
                                   bool codes = false) const {
    const int x_row_bytes = args.product.x_row_bytes;
    for_each_piece([&](int offset) {
      const int x_offset =
          codes ? offset - offset / (2 * kChunkInputBytes) * kChunkInputBytes : offset;
      const bool inside = x_offset < x_row_bytes;
      const std::byte* from = args.x + (inside ? x_offset : 0);
      for_each_row([&](int place, int row) {
        copy_async_16(address(place) + offset, from + int64_t{row} * x_row_bytes, inside);
      });
    });
    commit_async_copies();
  }

  // Gains are weights, so the first can be read while the previous kernel runs.
  NYBBLE_DEVICE Octet load_first_gains(const InputNorm& norm, int columns) const {
    for_each_piece([&](int offset) {
      if (offset / 2 < columns) prefetch_to_l2(norm.gain + offset / 2);
    });
    return load_gains(norm, columns, first_offset());
  }

  // In place of copying: does what RmsNormOp says. The first block also writes its outputs.
  NYBBLE_DEVICE void normalize(const ProductArgs& args, const InputNorm& norm, int tokens,
                               const Octet& first_gains, Partials& partials) const {
    const int columns = args.product.columns;
    const auto give = [&](void* output, int token, int offset, const Octet& x) {
      store_octet(at(token, offset), DType::bf16, 0, kOctet, x);
      if (blockIdx.x != 0 || output == nullptr || offset / 2 >= columns) return;
      store_octet(static_cast<uint16_t*>(output) + token * columns + offset / 2, DType::bf16, 0,
                  kOctet, x);
    };
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      float squares = 0;
      for_each_piece([&](int offset) {
        const Octet x = offset / 2 < columns ? load_sum(args, norm, token, offset / 2) : Octet{};
        give(norm.sum, token, offset, x);
#pragma unroll
        for (const float value : x.at) squares += value * value;
      });
      partials[token][warp_index()] = __float_as_uint(reduce_lanes(squares, kWarpThreads, Sum{}));
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      const float own = __uint_as_float(partials[token][lane_index() % kStreamWarps]);
      const float scale =
          rsqrtf(reduce_lanes(own, kStreamWarps, Sum{}) * norm.share + norm.epsilon);
      for_each_piece([&](int offset) {
        const Octet gains =
            offset == first_offset() ? first_gains : load_gains(norm, columns, offset);
        Octet x = piece(token, offset).widen();
#pragma unroll
        for (int i = 0; i < kOctet; ++i) x.at[i] = x.at[i] * scale * gains.at[i];
        give(norm.normed, token, offset, x);
      });
    }
  }

  // Leaves each chunk's 8-bit columns in the first half of the room that it had.
  template <Mma kMma, class ForEachRow>
  NYBBLE_DEVICE void narrow(const ForEachRow& for_each_row, Partials& partials,
                            float* scales) const {
    constexpr int kChunkBytes = staged_chunk_bytes(kMma);
    for_each_row([&](int place, int /*row*/) {
      uint32_t bits = 0;
      for_each_piece([&](int offset) { bits = max(bits, largest_bits(piece(place, offset))); });
      partials[place][warp_index()] = __reduce_max_sync(kAllLanes, bits);
    });
    __syncthreads();
    for_each_row([&](int place, int /*row*/) {
      const Narrower<kMma> narrower(
          __reduce_max_sync(kAllLanes, partials[place][lane_index() % kStreamWarps]));
      if (threadIdx.x == 0) scales[place] = narrower.scale();
      for_each_piece([&](int offset) {
        const uint2 codes = narrower.encode(piece(place, offset).widen());
        __syncwarp(0xFFFFU << (lane_index() & 16));  // Half a warp holds a chunk.
        *static_cast<uint2*>(at(place, offset - offset % kChunkBytes / 2)) = codes;
      });
    });
  }

 private:
  static constexpr int kThreads = kStreamWarps * kWarpThreads;

  // The first warps, which route, are the last to get a share.
  NYBBLE_DEVICE static int first_offset() { return (kThreads - 1 - threadIdx.x) * kPieceBytes; }

  template <class Visit>
  NYBBLE_DEVICE void for_each_piece(const Visit& visit) const {
#pragma unroll 1
    for (int offset = first_offset(); offset < row_bytes_ - kPieceBytes;
         offset += kThreads * kPieceBytes) {
      visit(offset);
    }
  }

  NYBBLE_DEVICE void* at(int place, int offset) const {
    return __cvta_shared_to_generic(address(place) + offset);
  }

  NYBBLE_DEVICE RawOctet piece(int place, int offset) const {
    return load_octet(at(place, offset), DType::bf16, 0, kOctet);
  }

  NYBBLE_DEVICE static Octet load_gains(const InputNorm& norm, int columns, int offset) {
    if (offset / 2 >= columns) return {};
    return load_octet(norm.gain + offset / 2, DType::f32, 0, kOctet).widen();
  }

  NYBBLE_DEVICE static Octet load_sum(const ProductArgs& args, const InputNorm& norm, int token,
                                      int column) {
    const auto load = [&](const void* array) {
      if (array == nullptr) return RawOctet{DType::bf16, {}};
      return load_octet(static_cast<const uint16_t*>(array) + token * args.product.columns + column,
                        DType::bf16, 0, kOctet);
    };
    const RawOctet terms[] = {load(args.x), load(norm.residual), load(norm.extra)};
    const float gate = norm.extra_gate != nullptr ? norm.extra_gate[token] : INFINITY;
    const float weight = times_sigmoid(1, gate);
    Octet x = terms[0].widen();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      x.at[i] += weight * terms[2].widen().at[i];
      x.at[i] = round_to(DType::bf16, x.at[i] + terms[1].widen().at[i]);
    }
    return x;
  }

  uint32_t memory_;
  int row_bytes_;
};

}  // namespace nybble::cuda
