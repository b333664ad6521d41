#pragma once

// The two products of attention on wgmma. Both take 64 queries, and 16 steps of depth.

#include "backends/cuda/matmul/tensor_cores.cuh"

namespace nybble::cuda::attention {

// Starts c = a b^T, plus c if `kAdd`, from two swizzled tiles.
template <bool kAdd, int kOctets>
NYBBLE_DEVICE void start_scores(float (&scores)[kOctets][4], uint64_t a, uint64_t b) {
  auto& c = reinterpret_cast<float (&)[4 * kOctets]>(scores);
  if constexpr (kOctets == 8) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NYBBLE_SUMS_64
                 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : NYBBLE_16("+f", 0), NYBBLE_16("+f", 16)
                 : "l"(a), "l"(b), "n"(+kAdd));
  } else {
    static_assert(kOctets == 16);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NYBBLE_SUMS_128
                 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : NYBBLE_16("+f", 0), NYBBLE_16("+f", 16), NYBBLE_16("+f", 32), NYBBLE_16("+f", 48)
                 : "l"(a), "l"(b), "n"(+kAdd));
  }
}

#define NYBBLE_SUM_VALUES(n, operands, ...)                                                 \
  if constexpr (kColumns == n)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NYBBLE_SUMS_##n \
               "}, " operands ", 1, 1, 1, 1;"                                               \
               : NYBBLE_16("+f", 0), __VA_ARGS__                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts c [64, kColumns] += a b, where the rows of the swizzled tile `b` are the keys.
template <int kColumns>
NYBBLE_DEVICE void start_sums(float* c, const uint32_t (&a)[4], uint64_t b) {
  NYBBLE_SUM_VALUES(64, "{%32, %33, %34, %35}, %36", NYBBLE_16("+f", 16));
  NYBBLE_SUM_VALUES(80, "{%40, %41, %42, %43}, %44", NYBBLE_16("+f", 16), NYBBLE_4("+f", 32),
                    NYBBLE_4("+f", 36));
  NYBBLE_SUM_VALUES(96, "{%48, %49, %50, %51}, %52", NYBBLE_16("+f", 16), NYBBLE_16("+f", 32));
  NYBBLE_SUM_VALUES(128, "{%64, %65, %66, %67}, %68", NYBBLE_16("+f", 16), NYBBLE_16("+f", 32),
                    NYBBLE_16("+f", 48));
}

// Keeps the compiler from moving the uses of these sums across a fence or a wait.
template <int kOctets>
NYBBLE_DEVICE void pin(float (&sums)[kOctets][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// The inverse of load_matrices.
NYBBLE_DEVICE void store_matrices(uint32_t row_address, const uint32_t (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

}  // namespace nybble::cuda::attention
