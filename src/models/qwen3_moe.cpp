#include <algorithm>

#include "models/config.h"
#include "models/families.h"

namespace nybble::models {

ValueId qwen3_moe(Decoder& decoder) {
  const Json& config = decoder.config();
  const bool bias = config.get("attention_bias", false);
  // Unlike the dense models, this one slides in every layer or in none.
  const AttentionOptions attention{.qkv_bias = bias,
                                   .output_bias = bias,
                                   .head_norms = true,
                                   .window = decoder.sliding_window()};
  const auto dense_layers = config["mlp_only_layers"].as_list<int64_t>();
  const int64_t sparse_step = read_size(config["decoder_sparse_step"], kMaxLayers, 1);
  const Routing routing =
      config.get("norm_topk_prob", false) ? Routing::softmax_of_chosen : Routing::softmax_of_all;
  return decoder.stack(
      [&](int64_t layer, ValueId x) { return decoder.attention(layer, x, attention); },
      [&](int64_t layer, ValueId x) {
        const bool dense =
            (layer + 1) % sparse_step != 0 || std::ranges::count(dense_layers, layer) != 0;
        return dense ? decoder.mlp(layer, x) : decoder.mixture_of_experts(layer, x, routing);
      });
}

}  // namespace nybble::models
