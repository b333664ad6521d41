#pragma once

#include <span>
#include <string_view>

#include "nybble/context.h"
#include "runtime/device.h"
#include "runtime/kernel.h"

namespace nybble {

std::span<const KernelEntry> kernels_for(DeviceKind kind);

// A device as Context names them, perhaps standing in for `target`, or a card that need not be
// present.
Device describe_device(std::string_view name, int threads, std::string_view target = {});

// The device of one of this machine's ranks: the next GPU for each, or a share of the cores.
Context context_of_rank(std::string_view device, int threads, std::string_view target, int rank,
                        int ranks);

DeviceInfo info_of(const Device& device);

}  // namespace nybble
