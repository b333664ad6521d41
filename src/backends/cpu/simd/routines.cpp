// Compiled once per instruction set: see layer.cmake.

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/simd/attend.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/rows.h"
#include "backends/cpu/simd/stage.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::NYBBLE_SET {
namespace {

uint32_t checksum(const std::byte* memory, int64_t bytes) {
  auto sums = hn::Zero(kU32);
  for (int64_t line = 0; line < bytes; line += kCacheLineBytes) {
    prefetch(memory, line + kPrefetchBytes);
    NYBBLE_UNROLL
    for (int64_t i = 0; i < kCacheLineBytes; i += 4 * kLanes) {
      sums += load_narrow<uint32_t>(memory + line + i);
    }
  }
  return hn::ReduceSum(kU32, sums);
}

}  // namespace

constinit const Routines kRoutines{
    .stage = stage,
    .multiply = multiply,
    .attend = attend,
    .rms_norm = rms_norm,
    .activate = activate_row,
    .largest = largest,
    .exponentiate = exponentiate,
    .tally = tally,
    .checksum = checksum,
};

}  // namespace nybble::cpu::NYBBLE_SET
HWY_AFTER_NAMESPACE();
