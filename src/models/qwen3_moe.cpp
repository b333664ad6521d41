#include <algorithm>

#include "models/config.h"
#include "models/families.h"

namespace nybble::models {
namespace {

ValueId build(Decoder& decoder, const ExpertOptions& experts, bool renormalize) {
  const Json& config = decoder.config();
  const bool bias = config.get("attention_bias", false);
  // Unlike the dense models, this one slides in every layer or in none.
  const AttentionOptions attention{.qkv_bias = bias,
                                   .output_bias = bias,
                                   .head_norms = true,
                                   .op = {.window = decoder.sliding_window()}};
  const auto dense_layers = config["mlp_only_layers"].as_list<int64_t>();
  const int64_t sparse_step = read_size(config["decoder_sparse_step"], kMaxLayers, 1);
  const MoeOptions moe{
      .experts = experts,
      .op = {.routing = renormalize ? Routing::softmax_of_chosen : Routing::softmax_of_all}};
  return decoder.stack(
      [&](int64_t layer, ValueId x) { return decoder.attention(layer, x, attention); },
      [&](int64_t layer, ValueId x) {
        const bool dense =
            (layer + 1) % sparse_step != 0 || std::ranges::count(dense_layers, layer) != 0;
        return dense ? decoder.mlp(layer, x) : decoder.mixture_of_experts(layer, x, moe);
      });
}

}  // namespace

ValueId qwen3_moe(Decoder& decoder) {
  return build(decoder, {}, decoder.config().get("norm_topk_prob", false));
}

ValueId qwen3_vl_moe(Decoder& decoder) {
  return build(decoder, {.usually_stacked = true, .transposed = true}, true);
}

}  // namespace nybble::models
