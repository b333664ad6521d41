#pragma once

// What the process may use of the machine. `root` is where /proc and /sys are found.

#include <cstdint>
#include <string>

namespace nybble::cpu {

// The physical cores in the affinity mask, and no more than the cgroup's quota pays for.
int usable_cores(const std::string& root = "");

struct MemoryLimits {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // Page cache that the kernel can reclaim counts as free.
};

// The tightest of the machine's limit and those of the process's cgroup and its ancestors.
MemoryLimits memory_limits(const std::string& root = "");

}  // namespace nybble::cpu
