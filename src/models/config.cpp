#include "models/config.h"

#include <cmath>
#include <string>

#include "core/error.h"

namespace nybble::models {

int64_t read_size(const Json& field, int64_t limit, std::optional<int64_t> fallback) {
  const int64_t size = field.is_null() ? fallback.value_or(0) : field.as<int64_t>();
  if (size < 1 || size > limit) field.refuse(text("an integer from 1 to {}", limit));
  return size;
}

int32_t read_span(const Json& field, std::optional<int64_t> fallback) {
  return static_cast<int32_t>(read_size(field, kMaxContext, fallback));
}

bool read_flag(const Json& field, bool fallback) {
  if (field.is_null()) return fallback;
  return field.is_number() ? field.as<double>() != 0 : field.as<bool>();
}

double read_positive(const Json& field, std::optional<double> fallback) {
  const double number = field.is_null() ? fallback.value_or(0) : field.as<double>();
  if (!std::isfinite(number) || number <= 0) field.refuse("a number above 0");
  return number;
}

Activation read_activation(const Json& field) {
  const std::string name = field.is_null() ? "silu" : field.as<std::string>();
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::gelu_tanh;
  if (name == "relu2") return Activation::relu2;
  field.refuse("one of silu, swish, gelu, gelu_pytorch_tanh, gelu_new, relu2");
}

Json first_of(const Json& config, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (config.has(name)) return config[name];
  }
  return config[*names.begin()];
}

MoeOp read_sigmoid_routing(const Json& config) {
  const int64_t groups = read_size(config["n_group"], kMaxExperts, 1);
  return {.routing =
              config.get("norm_topk_prob", true) ? Routing::sigmoid_renormalized : Routing::sigmoid,
          .groups = static_cast<int32_t>(groups),
          .top_groups = static_cast<int32_t>(read_size(config["topk_group"], groups, 1)),
          .scale = static_cast<float>(read_positive(config["routed_scaling_factor"], 1))};
}

void refuse_unimplemented_fields(const Json& config) {
  for (const char* name : {"attn_logit_softcapping", "clip_qkv", "dual_chunk_attention_config",
                           "final_logit_softcapping", "per_layer_config"}) {
    if (!config[name].is_empty()) config[name].refuse("null, since this is not implemented");
  }
  if (!config.get("is_causal", true)) config["is_causal"].refuse("true");
}

}  // namespace nybble::models
