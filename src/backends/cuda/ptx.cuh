#pragma once

// Thin wrappers of single instructions.

#include <cuda_bf16.h>

#include <cstdint>

#define NYBBLE_DEVICE __device__ __forceinline__

namespace nybble::cuda {

constexpr int kWarpThreads = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// Returns once the kernel before this one has finished and its writes can be seen. Read such data
// through plain pointers: the compiler may move a `const __restrict__` or __ldg load above this.
NYBBLE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NYBBLE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A barrier for all threads of a cluster, which also publishes their writes to each other. Work
// between its two halves holds no other thread up.
NYBBLE_DEVICE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}
NYBBLE_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}
NYBBLE_DEVICE void synchronize_cluster() {
  arrive_in_cluster();
  wait_for_cluster();
}

// The same place in the shared memory of another block of the cluster.
template <class T>
NYBBLE_DEVICE T* in_cluster_block(T* own, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
#endif
  return own;
}

// This thread's place in a one-dimensional grid, and the grid's size.
NYBBLE_DEVICE int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
NYBBLE_DEVICE int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

NYBBLE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A hint: an address outside the process's memory is ignored.
NYBBLE_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Makes the compiler keep `pointer` as it is, rather than fold its parts into each use.
template <class T>
NYBBLE_DEVICE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Rounds to nearest even; `low` comes first in memory.
NYBBLE_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
NYBBLE_DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
NYBBLE_DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

// c [16, 8] += a [16, 16] b [16, 8]. With g = lane / 4 and t = lane % 4, a lane holds pairs:
//   a: (row g, k 2t), (row g + 8, k 2t), (row g, k 2t + 8), (row g + 8, k 2t + 8)
//   b: (k 2t, column g), (k 2t + 8, column g)
//   c: (row g, column 2t), (row g + 8, column 2t)
NYBBLE_DEVICE void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the shared address of row r of
// matrix m, and each lane receives (row lane / 4, columns 2 (lane % 4) and the next) of all four.
NYBBLE_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

NYBBLE_DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// An 8 x 8 matrix of 16-bit values, held as load_matrices leaves it.
NYBBLE_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Starts to copy 16 aligned bytes to shared memory. If not `valid`, reads nothing and writes zeros.
NYBBLE_DEVICE void copy_async_16(uint32_t to, const void* from, bool valid = true) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, ignore; }" ::"r"(to),
      "l"(from), "r"(int{valid})
      : "memory");
}

NYBBLE_DEVICE void copy_async_8(uint32_t to, const void* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 8 : 0)
               : "memory");
}

NYBBLE_DEVICE void commit_async_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups are unfinished.
template <int kPending>
NYBBLE_DEVICE void wait_for_async_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace nybble::cuda
