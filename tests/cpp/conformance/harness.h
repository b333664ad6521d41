#pragma once

#include <span>
#include <string>
#include <vector>

#include "conformance/case.h"
#include "runtime/backend.h"
#include "runtime/compiled_graph.h"

namespace nybble::test {

// The activation modes in which a device has to run a case.
std::vector<ActivationMode> modes_for(const Case& test, const Device& device);

Problem problem_for(const Case& test, const Step& step, const Device& device, ActivationMode mode);

// Runs the case on every kernel that accepts it, and returns a line for each kernel that fails.
std::vector<std::string> run_case(const Case& test, Backend& backend,
                                  std::span<const KernelEntry> kernels);

}  // namespace nybble::test
