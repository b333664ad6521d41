#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "nybble/kernels.h"
#include "runtime/kernel.h"

namespace nybble {

struct RejectedKernel {
  std::string kernel;
  std::string reason;
};

struct Choice {
  const KernelEntry* kernel = nullptr;  // Null for a view or an empty result, which need none.
  Plan plan;
  std::vector<RejectedKernel> rejected;  // Every other kernel of the op.
  bool absorbed = false;                 // The next node's launch does the work.
};

// Throws if the filter names a kernel that does not exist, or forces one that the graph has no use
// for.
void check_filter(const KernelOptions& filter, std::span<const KernelEntry> kernels,
                  const Graph& graph);

// Every present weight of the problem in the form that `plan` reads it, in the order of slots.
std::vector<WeightUse> weight_uses(const Problem& problem, const Plan& plan);

// The cheapest kernel for the problem. If `packed` is given, only plans that read the weights in
// that form count. Throws, with each kernel's reason, if there is none.
Choice select_kernel(const Problem& problem, std::span<const KernelEntry> kernels,
                     const KernelOptions& filter = {},
                     const std::vector<WeightUse>* packed = nullptr);

}  // namespace nybble
