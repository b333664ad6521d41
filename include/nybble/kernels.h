#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace nybble {

// Whether the second product of a batch of experts starts while the first is still running.
// `automatic` takes whichever is estimated to be faster.
enum class MoeOverlap : uint8_t { automatic, on, off };

// Steers and shows the choice of kernels. `explain` gives their names, such as "cpu.moe.avx2".
struct KernelOptions {
  // This kernel runs every node of its op, or that is an error with the reason.
  std::string forced;
  std::vector<std::string> excluded;  // Shell patterns. Each must match a kernel of the device.
  // Reports each kernel, with its output's shape and its plan, the first time that it is launched
  // so. The lines go where warnings go.
  bool log = false;
  MoeOverlap moe_overlap = MoeOverlap::automatic;
  // If not empty, a GPU runs the kernels of this card ("a100") or architecture ("sm_80"), within
  // that card's limits.
  std::string target;
};

}  // namespace nybble
