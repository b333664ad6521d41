#pragma once

// mma.sync and wgmma for each operand type. The weights are `a`, since only that operand may come
// from registers, and so the tokens are the columns of `b` and of the sums.

#include <cstdint>
#include <type_traits>

#include "backends/cuda/matmul/mma.h"
#include "backends/cuda/ptx.cuh"

namespace nybble::cuda {

template <Mma kMma>
using SumOf = std::conditional_t<kMma == Mma::int8, int, float>;

#define NYBBLE_MMA(types, sum)                                           \
  asm("mma.sync.aligned.m16n8k32.row.col." types                         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
constexpr bool kWidensFp8 = true;
#else
constexpr bool kWidensFp8 = false;
#endif

// Half a step of E4M3 codes, as f16. Data-centre cards have no mma.sync for FP8, and the compiler's
// own stand-in takes many more registers.
NYBBLE_DEVICE void mma_widened(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const auto widen = [](uint32_t codes, int half) {
    uint32_t pair = 0;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<uint16_t>(codes >> 16 * half)));
    return pair;
  };
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(widen(a0, 0)), "r"(widen(a1, 0)), "r"(widen(a0, 1)), "r"(widen(a1, 1)),
        "r"(widen(b, 0)), "r"(widen(b, 1)));
}

// One step, with fragments as for mma_bf16.
template <Mma kMma>
NYBBLE_DEVICE void mma(SumOf<kMma> (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kMma == Mma::bf16) mma_bf16(c, a, b0, b1);
  if constexpr (kMma == Mma::e4m3 && kWidensFp8) {
    mma_widened(c, a[0], a[1], b0);
    mma_widened(c, a[2], a[3], b1);
  } else if constexpr (kMma == Mma::e4m3) {
#if __CUDA_ARCH__ >= 890  // No plan for an older card multiplies in FP8.
    NYBBLE_MMA("f32.e4m3.e4m3.f32", "+f");
#endif
  }
  if constexpr (kMma == Mma::int8) NYBBLE_MMA("s32.s8.s8.s32", "+r");
}

NYBBLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
NYBBLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Describes rows of 128 bytes whose 16-byte pieces are swizzled by row % 8, from a shared address
// that is a multiple of 1024.
NYBBLE_DEVICE uint64_t swizzled_tile(uint32_t address) {
  return address >> 4 | uint64_t{64} << 32 | uint64_t{1} << 62;
}

NYBBLE_DEVICE uint64_t advance_tile(uint64_t tile, uint32_t bytes) {
  return tile >> 32 << 32 | (static_cast<uint32_t>(tile) + bytes / 16);
}

#define NYBBLE_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NYBBLE_SUMS_32 NYBBLE_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NYBBLE_SUMS_48 NYBBLE_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NYBBLE_SUMS_64 NYBBLE_SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NYBBLE_SUMS_80 NYBBLE_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NYBBLE_SUMS_96 NYBBLE_SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NYBBLE_SUMS_112 NYBBLE_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NYBBLE_SUMS_128 NYBBLE_SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NYBBLE_4(sum, i) sum(c[i]), sum(c[i + 1]), sum(c[i + 2]), sum(c[i + 3])
#define NYBBLE_16(sum, i) \
  NYBBLE_4(sum, i), NYBBLE_4(sum, i + 4), NYBBLE_4(sum, i + 8), NYBBLE_4(sum, i + 12)
#define NYBBLE_WGMMA(n, types, options, sum)                                                   \
  if constexpr (kColumns == n)                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" NYBBLE_SUMS_##n               \
               "}, {%64, %65, %66, %67}, %68, 1" options ";"                                   \
               : NYBBLE_16(sum, 0), NYBBLE_16(sum, 16), NYBBLE_16(sum, 32), NYBBLE_16(sum, 48) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define NYBBLE_WGMMA_WIDTHS(...)  \
  NYBBLE_WGMMA(16, __VA_ARGS__);  \
  NYBBLE_WGMMA(32, __VA_ARGS__);  \
  NYBBLE_WGMMA(48, __VA_ARGS__);  \
  NYBBLE_WGMMA(64, __VA_ARGS__);  \
  NYBBLE_WGMMA(80, __VA_ARGS__);  \
  NYBBLE_WGMMA(96, __VA_ARGS__);  \
  NYBBLE_WGMMA(112, __VA_ARGS__); \
  NYBBLE_WGMMA(128, __VA_ARGS__)

// Starts one step of c [64, kColumns] += a b^T. Each warp holds 16 rows as for `mma`, with four
// sums per 8 columns.
template <Mma kMma, int kColumns>
NYBBLE_DEVICE void wgmma(SumOf<kMma> (&c)[64], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kMma == Mma::bf16) {
    NYBBLE_WGMMA_WIDTHS("k16.f32.bf16.bf16", ", 1, 1, 0", "+f");
  } else if constexpr (kMma == Mma::e4m3) {
    NYBBLE_WGMMA_WIDTHS("k32.f32.e4m3.e4m3", ", 1, 1", "+f");
  } else {
    NYBBLE_WGMMA_WIDTHS("k32.s32.s8.s8", "", "+r");
  }
}

}  // namespace nybble::cuda
