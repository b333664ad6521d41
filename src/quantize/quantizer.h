#pragma once

#include <string>

#include "nybble/quantize.h"
#include "quantize/stages.h"

namespace nybble::quantizer {

// `quantize_model`, on devices that are already open.
QuantizeReport write_quantized(const std::string& folder, const std::string& output,
                               const QuantizeOptions& options, const Machine& machine);

}  // namespace nybble::quantizer
