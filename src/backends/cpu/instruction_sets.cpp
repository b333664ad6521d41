#include "backends/cpu/instruction_sets.h"

#include <sys/auxv.h>

namespace nybble::cpu {

// Every feature that Highway's target lets the compiler use is checked.
uint32_t supported_instruction_sets() {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("x86-64-v3") && __builtin_cpu_supports("aes") &&
                    __builtin_cpu_supports("pclmul");
  const bool avx512 =
      avx2 && __builtin_cpu_supports("x86-64-v4") && __builtin_cpu_supports("avx512vnni") &&
      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
      __builtin_cpu_supports("avx512bitalg") && __builtin_cpu_supports("avx512vpopcntdq") &&
      __builtin_cpu_supports("gfni") && __builtin_cpu_supports("vpclmulqdq");
  // Intel's cores have the instruction too, but at a fraction of the rate of AMD's.
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  return uint32_t{avx512} | uint32_t{avx2} << 1 | 1U << 2 | (bf16 ? kFastBf16Dots : 0);
#else
  return uint32_t{(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0} | 1U << 1;
#endif
}

}  // namespace nybble::cpu
