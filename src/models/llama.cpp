#include "models/families.h"

namespace nybble::models {

ValueId llama(Decoder& decoder) {
  const bool attention_bias = decoder.config().get("attention_bias", false);
  const bool mlp_bias = decoder.config().get("mlp_bias", false);
  return decoder.stack(
      [&](int64_t layer, ValueId x) {
        return decoder.attention(layer, x,
                                 {.qkv_bias = attention_bias, .output_bias = attention_bias});
      },
      [&](int64_t layer, ValueId x) { return decoder.mlp(layer, x, {.bias = mlp_bias}); });
}

}  // namespace nybble::models
