#pragma once

// The seam between the plain C++ library and the plug-in.

#include <functional>
#include <memory>

#include "runtime/backend.h"

namespace nybble::cuda {

constexpr const char* kPluginFile = "libnybble_cuda.so";
constexpr const char* kPluginEntry = "nybble_cuda_open";

// What the plug-in has found out about a GPU.
struct Card {
  Device device;
  int driver_version = 0;  // 13000 for CUDA 13.0.
};

// Gives the description that the back end then goes by.
using Describe = std::function<Device(const Card& card)>;

// Opens GPU `index`, or throws with the reason.
using PluginEntry = void(int index, const Describe& describe, std::shared_ptr<Backend>& backend);

}  // namespace nybble::cuda
