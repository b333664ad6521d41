#include "models/families.h"

namespace nybble::models {

ValueId qwen2(Decoder& decoder) {
  return decoder.stack(
      [&](int64_t layer, ValueId x) {
        return decoder.attention(layer, x,
                                 {.qkv_bias = true, .op = {.window = decoder.window_of(layer)}});
      },
      [&](int64_t layer, ValueId x) { return decoder.mlp(layer, x); });
}

}  // namespace nybble::models
