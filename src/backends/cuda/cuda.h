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

// How `card` is described when it stands in for `target`: its own multiprocessors, memory and
// rates, and no feature or shared memory that either lacks. Throws if it is too old for that.
Device imitate(Device card, const Device& target);

// Loads the plug-in. Throws, with the reason, if there is no GPU or it cannot be used. With a
// `target`, the GPU stands in for that card.
std::shared_ptr<Backend> open(int index = 0, std::string_view target = {});

}  // namespace nybble::cuda
