#include <algorithm>

#include "models/config.h"
#include "models/families.h"

namespace nybble::models {
namespace {

// Most layers rotate and see their own chunk. The others see everything, with a temperature.
AttentionOptions attention_of(const Decoder& decoder, int64_t layer) {
  const Json& config = decoder.config();
  const Json listed = decoder.of_layer("no_rope_layers", layer);  // 1 means that it does rotate.
  const int64_t interval = read_size(config["no_rope_layer_interval"], kMaxLayers, 4);
  const bool rotates = listed.is_null() ? (layer + 1) % interval != 0 : listed.as<int64_t>() != 0;
  const Json chunk = config["attention_chunk_size"];  // Null means none, but missing the default.
  const bool chunked = decoder.is_local(layer, "chunked_attention",
                                        rotates && (chunk.is_missing() || !chunk.is_null()));
  const bool bias = config.get("attention_bias", false);
  AttentionOptions options{.qkv_bias = bias,
                           .output_bias = bias,
                           .weightless_norms = rotates && config.get("use_qk_norm", true),
                           .rotary = rotates ? Rotary::pairs : Rotary::none,
                           .chunk = chunked ? read_span(chunk, 8192) : 0};
  if (!rotates && read_flag(config["attn_temperature_tuning"], true)) {
    options.op.temperature_step = read_span(config["floor_scale"], 8192);
    options.op.temperature_slope = static_cast<float>(config.get("attn_scale", 0.1));
  }
  return options;
}

}  // namespace

ValueId llama4(Decoder& decoder) {
  const Json& config = decoder.config();
  const int64_t width = read_size(config["intermediate_size"], kMaxWidth);
  const MoeOptions moe{.module = "feed_forward",
                       .router = "router",
                       .experts = {.width = width, .usually_stacked = true, .transposed = true},
                       .op = {.routing = Routing::sigmoid, .weigh_inputs = true},
                       .shared = MlpOptions{.module = "shared_expert", .width = width}};
  const MlpOptions dense{.module = "feed_forward",
                         .width = read_size(config["intermediate_size_mlp"], kMaxWidth, 16384)};
  const auto moe_layers = config["moe_layers"].as_list<int64_t>();
  const int64_t moe_step = read_size(config["interleave_moe_layer_step"], kMaxLayers, 1);
  return decoder.stack(
      [&](int64_t layer, ValueId x) {
        return decoder.attention(layer, x, attention_of(decoder, layer));
      },
      [&](int64_t layer, ValueId x) {
        const bool sparse = config.has("moe_layers") ? std::ranges::count(moe_layers, layer) != 0
                                                     : (layer + 1) % moe_step == 0;
        return sparse ? decoder.mixture_of_experts(layer, x, moe) : decoder.mlp(layer, x, dense);
      });
}

}  // namespace nybble::models
