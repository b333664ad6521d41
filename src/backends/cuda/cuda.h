#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "runtime/backend.h"

namespace nybble::cuda {

// Needs neither nvcc nor a GPU.
std::span<const KernelEntry> kernels();

// The description of a card, by name ("h100") or architecture ("sm_90").
Device describe_target(std::string_view target);

// Whether this machine has an NVIDIA GPU that the process may see, usable or not.
bool gpu_present();

// Loads the plug-in. Throws, with the reason, if there is no GPU or it cannot be used.
std::shared_ptr<Backend> open(int index = 0);

}  // namespace nybble::cuda
