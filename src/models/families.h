#pragma once

#include "models/decoder.h"

namespace nybble::models {

// Each builds the whole forward pass and returns the logits.
ValueId deepseek_v2(Decoder& decoder);
ValueId deepseek_v3(Decoder& decoder);
ValueId gpt_oss(Decoder& decoder);
ValueId granite_moe(Decoder& decoder);
ValueId llama(Decoder& decoder);
ValueId llama4(Decoder& decoder);
ValueId nemotron_h(Decoder& decoder);
ValueId qwen2(Decoder& decoder);
ValueId qwen3(Decoder& decoder);
ValueId qwen3_5(Decoder& decoder);
ValueId qwen3_5_moe(Decoder& decoder);
ValueId qwen3_moe(Decoder& decoder);
ValueId qwen3_vl_moe(Decoder& decoder);

}  // namespace nybble::models
