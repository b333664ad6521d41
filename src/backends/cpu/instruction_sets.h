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
namespace baseline {
extern const Routines kRoutines;
}

struct InstructionSet {
  const char* name;
  const char* requirement;
  double flops_per_core;  // Nominal.
  const Routines* routines;
};

// The best comes first. Set i is bit i of Device::instruction_sets.
inline constexpr std::array kInstructionSets{
#ifdef __x86_64__
    InstructionSet{"avx512", "AVX-512 with VNNI and VBMI2", 128e9, &avx512::kRoutines},
    InstructionSet{"avx2", "AVX2 and FMA", 64e9, &avx2::kRoutines},
    InstructionSet{"sse2", "SSE2", 16e9, &baseline::kRoutines},
#else
    InstructionSet{"neon", "NEON", 32e9, &baseline::kRoutines},
#endif
};

uint32_t supported_instruction_sets();

}  // namespace nybble::cpu
