#pragma once

// The Mamba-2 and Gated DeltaNet blocks, from the normalised stream to what is added to it.

#include <string>

#include "models/decoder.h"

namespace nybble::models {

ValueId mamba2(Decoder& decoder, const std::string& module, ValueId x);
ValueId gated_delta_net(Decoder& decoder, const std::string& module, ValueId x);

}  // namespace nybble::models
