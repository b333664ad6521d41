#pragma once

// Kernels that have never run on their hardware prove themselves on each card before they are used.
// That happens in a child process, since a trap or a hang would take the CUDA context with it.

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/backend.h"

namespace nybble::cuda {

constexpr const char* kProofProgram = "nybble-prove";

// What the child prints once it has the GPU, and as its last line if all is well.
constexpr std::string_view kProofStarted = "started\n";
constexpr std::string_view kProofPassed = "passed\n";

struct Proof {
  std::vector<std::string> command;
  std::filesystem::path verdict;  // Where it is remembered, if anywhere.
  std::chrono::milliseconds deadline = std::chrono::seconds(30);
};

// Why the proof failed, or nothing. Runs the child unless there is a verdict. A child that never
// got as far as the kernels leaves none.
std::string failure_of(const Proof& proof);

// The child's side: the GPU with no kernel held back for want of a proof, and the comparison of its
// native FP4 kernels with the portable ones, which throws if they differ.
std::shared_ptr<Backend> open_unproven(int index, std::string_view target = {});
void compare_with_portable(const std::shared_ptr<Backend>& backend);

}  // namespace nybble::cuda
