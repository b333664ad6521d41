#include <string>

#include "models/config.h"
#include "models/families.h"
#include "models/recurrent.h"

namespace nybble::models {
namespace {

bool attends(const Decoder& decoder, int64_t layer) {
  const Json type = decoder.of_layer("layer_types", layer);
  if (type.is_null()) {
    return (layer + 1) % read_size(decoder.config()["full_attention_interval"], kMaxLayers, 4) == 0;
  }
  const auto name = type.as<std::string>();
  if (name != "full_attention" && name != "linear_attention") {
    type.refuse("full_attention or linear_attention");
  }
  return name == "full_attention";
}

// Gated DeltaNet in most layers and gated attention in the others.
ValueId hybrid_stack(Decoder& decoder, const Decoder::Branch& feed_forward) {
  const Json& config = decoder.config();
  if (!config.get("attn_output_gate", true)) config["attn_output_gate"].refuse("true");
  if (!config["rope_parameters"].has("partial_rotary_factor")) {
    read_positive(config["partial_rotary_factor"]);  // The decoder's default is not this family's.
  }
  const bool bias = config.get("attention_bias", false);
  const AttentionOptions attention{.qkv_bias = bias,
                                   .output_bias = bias,
                                   .head_norms = true,
                                   .output_gate = true,
                                   .partial_rotary = true};
  decoder.modules().centre_norms_on_zero();
  return decoder.stack(
      [&](int64_t layer, ValueId x) {
        return attends(decoder, layer)
                   ? decoder.attention(layer, x, attention)
                   : gated_delta_net(decoder, decoder.module(layer, "linear_attn"), x);
      },
      feed_forward);
}

}  // namespace

ValueId qwen3_5(Decoder& decoder) {
  return hybrid_stack(decoder, [&](int64_t layer, ValueId x) { return decoder.mlp(layer, x); });
}

ValueId qwen3_5_moe(Decoder& decoder) {
  const Json& config = decoder.config();
  if (!config["mlp_only_layers"].is_empty()) config["mlp_only_layers"].refuse("an empty list");
  const MoeOptions moe{
      .shared =
          MlpOptions{.module = "shared_expert",
                     .width = read_size(config["shared_expert_intermediate_size"], kMaxWidth)},
      .shared_gate = "shared_expert_gate"};
  return hybrid_stack(
      decoder, [&](int64_t layer, ValueId x) { return decoder.mixture_of_experts(layer, x, moe); });
}

}  // namespace nybble::models
