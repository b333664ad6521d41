#include "models/families.h"

namespace nybble::models {

ValueId qwen3(Decoder& decoder) {
  const bool bias = decoder.config().get("attention_bias", false);
  return decoder.stack(
      [&](int64_t layer, ValueId x) {
        return decoder.attention(layer, x,
                                 {.qkv_bias = bias,
                                  .output_bias = bias,
                                  .head_norms = true,
                                  .op = {.window = decoder.window_of(layer)}});
      },
      [&](int64_t layer, ValueId x) { return decoder.mlp(layer, x); });
}

}  // namespace nybble::models
