// Compiled once per instruction set: see layer.cmake.

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/simd/attend.h"
#include "backends/cpu/simd/dense.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pages.h"
#include "backends/cpu/simd/recur.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/simd/stage.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {
namespace {

uint32_t checksum(const std::byte* memory, int64_t bytes, int64_t streams) {
  const int64_t stream_bytes = bytes / streams;
  auto sums = hn::Zero(kU32);
  constexpr int64_t kRunBytes = 4 * kCacheLineBytes;
  for (int64_t first = 0; first < stream_bytes; first += kRunBytes) {
    for (int64_t run = first; run < bytes; run += stream_bytes) {
      prefetch<kRunBytes>(memory, run + kPrefetchBytes);
      NYBBLE_UNROLL
      for (int64_t i = 0; i < kRunBytes; i += 4 * kLanes)
        sums += load_narrow<uint32_t>(memory + run + i);
    }
  }
  return hn::ReduceSum(kU32, sums);
}

}  // namespace

constinit const Routines kRoutines{
    .stage = stage,
    .multiply = multiply,
    .cache = cache_token,
    .attend = attend,
    .merge = merge,
    .convolve = convolve,
    .advance = advance,
    .rms_norm = rms_norm,
    .activate = activate_row,
    .largest = largest,
    .exponentiate = exponentiate,
    .tally = tally,
    .checksum = checksum,
    .multiply_dense = multiply_dense,
    .exponentiate_and_sum = exponentiate_and_sum,
};

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
