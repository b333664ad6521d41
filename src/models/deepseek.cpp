#include <cmath>

#include "core/error.h"
#include "graph/weights.h"
#include "models/config.h"
#include "models/families.h"

namespace nybble::models {
namespace {

constexpr float kLatentEpsilon = 1e-6F;  // Whatever `rms_norm_eps` says.

// A head's key and value are linear in one latent vector, which all heads share with a few rotated
// elements. So the key's matrix moves to the query, and the value's to the output, and attention
// runs on heads of [rotated, latent]. The cache holds just that, once a token.
ValueId latent_attention(Decoder& decoder, int64_t layer, ValueId x) {
  const Json& config = decoder.config();
  Modules& modules = decoder.modules();
  GraphBuilder& graph = decoder.graph();
  const std::string name = decoder.module(layer, "self_attn");
  const Dim tokens = graph.type(x).shape.front();
  const int64_t heads = read_size(config["num_attention_heads"], kMaxHeads);
  const int64_t latent = read_size(config["kv_lora_rank"], kMaxHeadSize);
  const int64_t rotated = read_size(config["qk_rope_head_dim"], kMaxHeadSize);
  const int64_t plain = read_size(config["qk_nope_head_dim"], kMaxHeadSize);
  const int64_t value_size = read_size(config["v_head_dim"], kMaxHeadSize);
  if (rotated % 2 != 0) config["qk_rope_head_dim"].refuse("an even size");
  const Rotary rotary = config.get("rope_interleave", true) ? Rotary::pairs : Rotary::halves;
  const auto by_head = [&](ValueId y) { return graph.reshape(y, {tokens, {heads}, {-1}}); };
  const auto flat = [&](ValueId y) { return graph.reshape(y, {tokens, {-1}}); };
  const auto rotate = [&](ValueId y) {
    y = graph.reshape(flat(y), {tokens, {-1}, {rotated + latent}});
    return flat(decoder.rotate(y, rotated_size(config, rotated, false), rotary));
  };
  const Weight expansion =
      modules.stored(name + ".kv_b_proj", heads * (plain + value_size), latent);
  const auto expansion_rows = [&](int64_t first, int64_t rows) {
    return graph.weight(select_head_rows(expansion, heads, first, rows));
  };

  const bool low_rank = config.has("q_lora_rank");
  ValueId query_input = x;
  if (low_rank) {
    const int64_t rank = read_size(config["q_lora_rank"], kMaxWidth);
    query_input =
        modules.rms_norm(name + ".q_a_layernorm",
                         modules.linear(name + ".q_a_proj", x, rank, false), kLatentEpsilon);
  }
  const auto query_part = [&](int64_t first, int64_t count) {
    return by_head(modules.linear(name + (low_rank ? ".q_b_proj" : ".q_proj"), query_input,
                                  HeadRows{heads, plain + rotated, first, count}, false));
  };
  const ValueId absorbed =
      graph.head_linear(query_part(0, plain), expansion_rows(0, plain), /*transposed=*/true);
  const ValueId query = rotate(graph.concat({query_part(plain, rotated), absorbed}));

  const auto key_part = [&](int64_t first, int64_t count) {
    return modules.linear(name + ".kv_a_proj_with_mqa", x,
                          HeadRows{1, latent + rotated, first, count}, false);
  };
  const ValueId normed =
      modules.rms_norm(name + ".kv_a_layernorm", key_part(0, latent), kLatentEpsilon);
  const ValueId key = rotate(graph.concat({key_part(latent, rotated), normed}));

  const float scale =
      decoder.rope_table(rotated).score_gain / std::sqrt(static_cast<float>(plain + rotated));
  const ValueId mixed = modules.attention(name, graph.concat({query, key}), decoder.batch(),
                                          {.heads = static_cast<int32_t>(heads),
                                           .kv_heads = 1,
                                           .head_size = static_cast<int32_t>(rotated + latent),
                                           .scale = scale,
                                           .keys_are_values = true});
  const ValueId values =
      graph.head_linear(by_head(mixed), expansion_rows(plain, value_size), /*transposed=*/false);
  return modules.linear(name + ".o_proj", flat(values), decoder.width(), false);
}

void expect_word(const Json& field, const char* word) {
  if (!field.is_null() && field.as<std::string>() != word) field.refuse(word);
}

ValueId build(Decoder& decoder, MoeOptions moe) {
  const Json& config = decoder.config();
  for (const char* name : {"attention_bias", "mlp_bias"}) {
    if (config.get(name, false)) config[name].refuse("false");
  }
  if (config.get<int64_t>("moe_layer_freq", 1) != 1) config["moe_layer_freq"].refuse("1");
  if (config.get<int64_t>("n_shared_experts", 0) != 0) {
    moe.shared = {.module = "shared_experts",
                  .width = read_size(config["n_shared_experts"], kMaxExperts) *
                           read_size(config["moe_intermediate_size"], kMaxWidth)};
  }
  const auto dense_layers = config.get<int64_t>("first_k_dense_replace");
  return decoder.stack(
      [&](int64_t layer, ValueId x) { return latent_attention(decoder, layer, x); },
      [&](int64_t layer, ValueId x) {
        return layer < dense_layers ? decoder.mlp(layer, x)
                                    : decoder.mixture_of_experts(layer, x, moe);
      });
}

}  // namespace

ValueId deepseek_v2(Decoder& decoder) {
  const Json& config = decoder.config();
  expect_word(config["scoring_func"], "softmax");
  if (config.get("norm_topk_prob", false)) config["norm_topk_prob"].refuse("false");
  MoeOp op = read_sigmoid_routing(config);
  op.routing = Routing::softmax_of_all;
  op.keys_per_group = 1;
  if (config.get<std::string>("topk_method", "greedy") == "greedy") {
    op.groups = op.top_groups = 1;
  } else {
    expect_word(config["topk_method"], "group_limited_greedy");
  }
  return build(decoder, {.op = op});
}

ValueId deepseek_v3(Decoder& decoder) {
  const Json& config = decoder.config();
  expect_word(config["scoring_func"], "sigmoid");
  expect_word(config["topk_method"], "noaux_tc");
  return build(decoder, {.experts = {.choice_bias = true}, .op = read_sigmoid_routing(config)});
}

}  // namespace nybble::models
