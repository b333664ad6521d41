#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "models/config.h"
#include "models/families.h"
#include "models/recurrent.h"

namespace nybble::models {
namespace {

constexpr const char* kMixer = "mixer";

// The letters of `hybrid_override_pattern`, which newer configs spell out in `layers_block_type`.
enum class Mixer : char { mamba = 'M', attention = '*', experts = 'E', mlp = '-' };

Mixer mixer_of(const Decoder& decoder, int64_t layer) {
  constexpr std::array<std::pair<std::string_view, Mixer>, 6> kNames{
      {{"mamba", Mixer::mamba},
       {"linear_attention", Mixer::mamba},
       {"attention", Mixer::attention},
       {"full_attention", Mixer::attention},
       {"moe", Mixer::experts},
       {"mlp", Mixer::mlp}}};
  if (const Json type = decoder.of_layer("layers_block_type", layer); !type.is_null()) {
    for (const auto& [name, mixer] : kNames) {
      if (type.as<std::string>() == name) return mixer;
    }
    type.refuse("one of mamba, attention, moe, mlp");
  }
  const Json field = decoder.config()["hybrid_override_pattern"];
  const auto pattern = field.as<std::string>();
  if (std::ssize(pattern) != decoder.layer_count() ||
      pattern.find_first_not_of("M*E-") != std::string::npos) {
    field.refuse(text("{} of the letters M, *, E and -", decoder.layer_count()));
  }
  return static_cast<Mixer>(pattern[layer]);
}

MoeOptions experts_like(MlpOptions mlp, const Json& config) {
  if (read_size(config["n_shared_experts"], kMaxExperts, 1) != 1) {
    config["n_shared_experts"].refuse("1");
  }
  mlp.module = "shared_experts";
  mlp.width = read_size(config["moe_shared_expert_intermediate_size"], kMaxWidth);
  const Json latent = config["moe_latent_size"];
  return {.module = kMixer,
          .experts = {.gated = false, .choice_bias = true, .gate_up_stack = "experts.up_proj"},
          .activation = mlp.activation,
          .op = read_sigmoid_routing(config),
          .shared = mlp,
          .latent_width = latent.is_null() ? 0 : read_size(latent, kMaxWidth),
          .latent_bias = mlp.bias};
}

}  // namespace

// A layer has one mixer. Attention has no rotation, whatever `rope_theta` says.
ValueId nemotron_h(Decoder& decoder) {
  const Json& config = decoder.config();
  if (config.has("sliding_window")) config["sliding_window"].refuse("null");
  if (config.get("attention_bias", false)) config["attention_bias"].refuse("false");
  read_positive(config["layer_norm_epsilon"]);  // The decoder's default is not this family's.
  const MlpOptions mlp{.module = kMixer,
                       .bias = config.get("mlp_bias", false),
                       .gated = false,
                       .activation = config.has("mlp_hidden_act")
                                         ? read_activation(config["mlp_hidden_act"])
                                         : Activation::relu2};
  const auto mix = [&](int64_t layer, ValueId x) {
    switch (mixer_of(decoder, layer)) {
      case Mixer::mamba:
        return mamba2(decoder, decoder.module(layer, kMixer), x);
      case Mixer::attention:
        return decoder.attention(layer, x, {.module = kMixer, .rotary = Rotary::none});
      case Mixer::experts:
        return decoder.mixture_of_experts(layer, x, experts_like(mlp, config));
      default:
        return decoder.mlp(layer, x, mlp);
    }
  };
  ValueId x = decoder.embed();
  for (int64_t layer = 0; layer < decoder.layer_count(); ++layer) {
    x = decoder.residual(layer, x, "norm", mix);
  }
  return decoder.logits(x);
}

}  // namespace nybble::models
