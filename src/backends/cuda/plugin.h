#pragma once

// The seam between the plain C++ library and the plug-in.

#include <memory>

#include "runtime/backend.h"

namespace nybble::cuda {

constexpr const char* kPluginFile = "libnybble_cuda.so";
constexpr const char* kPluginEntry = "nybble_cuda_open";

// Opens GPU `index`, or throws with the reason.
using PluginEntry = void(int index, std::shared_ptr<Backend>& backend);

}  // namespace nybble::cuda
