#pragma once

#include <string>
#include <vector>

namespace nybble {

// Steers and shows the choice of kernels. `explain` gives their names, such as "cuda.moe.tiled".
struct KernelOptions {
  // This kernel runs every node of its op, or that is an error with the reason.
  std::string forced;
  std::vector<std::string> excluded;  // Shell patterns. Each must match a kernel of the device.
  // Reports each kernel, with its output's shape and its plan, the first time that it is launched
  // so. The lines go where warnings go.
  bool log = false;
};

}  // namespace nybble
