#pragma once

// Thin wrappers of barriers, which every card has, and of what sm_90 added to them. Addresses in
// shared memory are 32-bit.

#include <cstddef>
#include <cstdint>

#include "backends/cuda/ptx.cuh"

namespace nybble::cuda {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasBulkCopies = true;
#else
constexpr bool kHasBulkCopies = false;
#endif

// Tells the compiler that all lanes agree on a value, and keeps it from working it out afresh at
// each use.
template <class T>
NYBBLE_DEVICE T held(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

NYBBLE_DEVICE const std::byte* shared_pointer(uint32_t address) {
  return static_cast<const std::byte*>(__cvta_shared_to_generic(address));
}

NYBBLE_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Orders ordinary accesses to shared memory before those of the copy engine and of wgmma.
NYBBLE_DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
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

// Before sm_90 a wait cannot sleep until the barrier wakes it, and must not hog the scheduler.
#if __CUDA_ARCH__ >= 900
#define NYBBLE_POLL "mbarrier.try_wait.parity.shared.b64 p, [%0], %1;\n"
#else
#define NYBBLE_POLL "mbarrier.test_wait.parity.shared.b64 p, [%0], %1;\n@!p nanosleep.u32 20;\n"
#endif

// Waits for the phase with this parity to end. Traps after 9 to 13 seconds, which is when the high
// word of the nanosecond timer has moved on three times.
NYBBLE_DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred p;\n"
      ".reg .u32 start, now;\n" NYBBLE_POLL
      "@p bra.uni done;\n"
      "mov.u32 start, %%globaltimer_hi;\n"
      "again:\n" NYBBLE_POLL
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

// The same without the copy engine, for at most kMostBytes. Called by the whole warp.
template <int kMostBytes>
NYBBLE_DEVICE void copy_by_lanes(uint32_t to, const std::byte* from, int bytes, int lane) {
#pragma unroll
  for (int offset = 0; offset < kMostBytes; offset += 16 * kWarpThreads) {
    if (offset < bytes - 16 * lane)
      copy_async_16(to + 16 * lane + offset, from + 16 * lane + offset);
  }
}

NYBBLE_DEVICE void prefetch_bulk_to_l2(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// True in one lane. Unlike a test of the lane's number, it lets the compiler issue copies directly.
NYBBLE_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// The inverse of load_matrices_transposed: one instruction from sm_90 on.
template <bool kPortable = false>
NYBBLE_DEVICE void store_matrices_transposed(uint32_t row_address, const uint32_t (&from)[4]) {
  if constexpr (kPortable) {
    const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t to = __shfl_sync(kAllLanes, row_address, 8 * i + lane / 4) + lane % 4 * 4;
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(transpose_matrix(from[i])) : "memory");
    }
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
        "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
        : "memory");
  }
}

template <int kRegisters>
NYBBLE_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
NYBBLE_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Adds one to a counter, after all that this thread has written or seen written.
NYBBLE_DEVICE void count_released(int* counter) {
  asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Waits for `count` calls of count_released, for as long as wait_for_phase would.
NYBBLE_DEVICE void wait_for_count(const int* counter, int count) {
  const auto clock = [] {
    uint32_t high_word = 0;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(high_word));
    return high_word;
  };
  for (const uint32_t start = clock();;) {
    int seen = 0;
    asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen >= count) return;
    if (clock() - start >= 3) __trap();
  }
}

}  // namespace nybble::cuda
