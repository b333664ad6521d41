#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/routines.h"

namespace nybble::cpu {

namespace avx512 {
extern const Routines kRoutines;
}
namespace avx2 {
extern const Routines kRoutines;
}
namespace neon_dot {
extern const Routines kRoutines;
}
namespace baseline {
extern const Routines kRoutines;
}

struct InstructionSet {
  const char* name;
  const char* requirement;
  double flops_per_core;  // Nominal.
  const Routines* routines;
  bool bf16_dots = false;  // Whether the routines take Precision::bf16.
};

// The best comes first. Set i is bit i of Device::instruction_sets.
inline constexpr std::array kInstructionSets{
#ifdef __x86_64__
    InstructionSet{"avx512", "AVX-512 with VNNI and VBMI2", 128e9, &avx512::kRoutines, true},
    InstructionSet{"avx2", "AVX2 and FMA", 64e9, &avx2::kRoutines},
    InstructionSet{"sse2", "SSE2", 16e9, &baseline::kRoutines},
#else
    InstructionSet{"neon_dot", "NEON with dot products", 48e9, &neon_dot::kRoutines},
    InstructionSet{"neon", "NEON", 32e9, &baseline::kRoutines},
#endif
};

// A further bit of Device::instruction_sets: bf16 dot products that outrun two f32 multiplications.
constexpr uint32_t kFastBf16Dots = 1U << 31;

uint32_t supported_instruction_sets();

}  // namespace nybble::cpu
