#pragma once

#include "models/decoder.h"

namespace nybble::models {

// Each builds the whole forward pass and returns the logits.
ValueId granite_moe(Decoder& decoder);
ValueId llama(Decoder& decoder);
ValueId nemotron_h(Decoder& decoder);
ValueId qwen2(Decoder& decoder);
ValueId qwen3(Decoder& decoder);
ValueId qwen3_5(Decoder& decoder);
ValueId qwen3_5_moe(Decoder& decoder);
ValueId qwen3_moe(Decoder& decoder);
ValueId qwen3_vl_moe(Decoder& decoder);

}  // namespace nybble::models
