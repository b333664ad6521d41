#pragma once

// Thin wrappers of sm_90's barriers, bulk copies and warpgroup products. Addresses in shared memory
// are 32-bit.

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx.cuh"

namespace nybble::cuda {

// Tells the compiler that all lanes agree on a value, and keeps it from working it out afresh at
// each use.
NYBBLE_DEVICE uint32_t held(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

NYBBLE_DEVICE const std::byte* shared_pointer(uint32_t address) {
  return static_cast<const std::byte*>(__cvta_shared_to_generic(address));
}

NYBBLE_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Orders ordinary accesses to shared memory before those of the copy engine and of wgmma.
NYBBLE_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

NYBBLE_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

NYBBLE_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier copy_async_16 calls have landed.
NYBBLE_DEVICE void arrive_after_async_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the phase with this parity to end. Traps after 9 to 13 seconds, which is when the high
// word of the nanosecond timer has moved on three times.
NYBBLE_DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      ".reg .u32 start, now;\n"
      "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
      "@p bra.uni done;\n"
      "mov.u32 start, %%globaltimer_hi;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
      "@p bra.uni done;\n"
      "mov.u32 now, %%globaltimer_hi;\n"
      "sub.u32 now, now, start;\n"
      "setp.lt.u32 p, now, 3;\n"
      "@p bra.uni again;\n"
      "trap;\n"
      "done:\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// A place in a ring of stages that barriers guard.
struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  NYBBLE_DEVICE void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// The L2 policy of data that is read once, or of any other.
NYBBLE_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Starts to copy a multiple of 16 aligned bytes, which count towards `barrier` as they land.
NYBBLE_DEVICE void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier,
                             uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// True in one lane. Unlike a test of the lane's number, it lets the compiler issue copies directly.
NYBBLE_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// The inverse of load_matrices_transposed.
NYBBLE_DEVICE void store_matrices_transposed(uint32_t row_address, const uint32_t (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

template <int kRegisters>
NYBBLE_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
NYBBLE_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

NYBBLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
NYBBLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Describes rows of 128 bytes whose 16-byte pieces are swizzled by row % 8, from an address that is
// a multiple of 1024 plus the offset along the row.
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
#define NYBBLE_EIGHT(i)                                                                       \
  "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), \
      "+f"(c[i + 6]), "+f"(c[i + 7])
#define NYBBLE_WGMMA(n)                                                                     \
  if constexpr (kColumns == n)                                                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" NYBBLE_SUMS_##n \
               "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"                                  \
               : NYBBLE_EIGHT(0), NYBBLE_EIGHT(8), NYBBLE_EIGHT(16), NYBBLE_EIGHT(24),      \
                 NYBBLE_EIGHT(32), NYBBLE_EIGHT(40), NYBBLE_EIGHT(48), NYBBLE_EIGHT(56)     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Starts c [64, kColumns] += a [64, 16] b [kColumns, 16]^T. Each warp holds
// 16 rows as for mma_bf16, with four sums per 8 columns.
template <int kColumns>
NYBBLE_DEVICE void wgmma_bf16(float (&c)[64], const uint32_t (&a)[4], uint64_t b) {
  NYBBLE_WGMMA(16);
  NYBBLE_WGMMA(32);
  NYBBLE_WGMMA(48);
  NYBBLE_WGMMA(64);
  NYBBLE_WGMMA(80);
  NYBBLE_WGMMA(96);
  NYBBLE_WGMMA(112);
  NYBBLE_WGMMA(128);
}

}  // namespace nybble::cuda
