#pragma once

#include <memory>
#include <span>

#include "runtime/backend.h"

namespace nybble::cpu {

std::span<const KernelEntry> kernels();

// With 0 threads, as many as the process may really use.
std::shared_ptr<Backend> open(int threads = 0);

}  // namespace nybble::cpu
