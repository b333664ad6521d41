#include "models/config.h"
#include "models/families.h"

namespace nybble::models {

// Llama with experts, and with constant factors on the embedding, the branches and the logits.
ValueId granite_moe(Decoder& decoder) {
  const Json& config = decoder.config();
  const auto factor = [&](const char* name) { return read_positive(config[name], 1); };
  const bool bias = config.get("attention_bias", false);
  const AttentionOptions attention{.qkv_bias = bias,
                                   .output_bias = bias,
                                   .scale = static_cast<float>(factor("attention_multiplier"))};
  const MoeOptions moe{.module = "block_sparse_moe",
                       .router = "router.layer",
                       .experts = {.width = read_size(config["intermediate_size"], kMaxWidth),
                                   .usually_stacked = true,
                                   .gate_up_stack = "input_linear.weight",
                                   .down_stack = "output_linear.weight"}};
  const double branch_factor = factor("residual_multiplier");
  const ValueId stream = decoder.layers(
      decoder.scaled(decoder.embed(), factor("embedding_multiplier")),
      [&](int64_t layer, ValueId x) {
        return decoder.scaled(decoder.attention(layer, x, attention), branch_factor);
      },
      [&](int64_t layer, ValueId x) {
        return decoder.scaled(decoder.mixture_of_experts(layer, x, moe), branch_factor);
      });
  return decoder.logits(stream, 1 / factor("logits_scaling"));
}

}  // namespace nybble::models
