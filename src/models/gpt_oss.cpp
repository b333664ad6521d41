#include "core/error.h"
#include "models/config.h"
#include "models/families.h"

namespace nybble::models {

ValueId gpt_oss(Decoder& decoder) {
  const Json& config = decoder.config();
  for (const auto& [name, fixed] : {std::pair{"swiglu_limit", 7.0}, {"swiglu_alpha", 1.702}}) {
    if (config.get(name, fixed) != fixed) config[name].refuse(text("{}", fixed));
  }
  const bool bias = config.get("attention_bias", true);
  const int32_t window = read_span(config["sliding_window"], 128);
  const MoeOptions moe{.router = "router",
                       .router_bias = true,
                       .experts = {.width = read_size(config["intermediate_size"], kMaxWidth),
                                   .bias = true,
                                   .usually_stacked = true,
                                   .transposed = true,
                                   .interleaved = true},
                       .activation = Activation::clamped_swiglu};
  return decoder.stack(
      [&](int64_t layer, ValueId x) {
        const bool slides = decoder.is_local(layer, "sliding_attention", layer % 2 == 0);
        return decoder.attention(layer, x,
                                 {.qkv_bias = bias,
                                  .output_bias = bias,
                                  .sinks = true,
                                  .op = {.window = slides ? window : 0}});
      },
      [&](int64_t layer, ValueId x) { return decoder.mixture_of_experts(layer, x, moe); });
}

}  // namespace nybble::models
