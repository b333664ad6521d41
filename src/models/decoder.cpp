#include "models/decoder.h"

#include <cmath>
#include <utility>
#include <vector>

#include "core/error.h"
#include "models/config.h"

namespace nybble::models {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens";
constexpr const char* kHead = "lm_head";

std::string module_of(int64_t layer, const char* part) {
  return text("model.layers.{}.{}", layer, part);
}

}  // namespace

Decoder::Decoder(const Json& config, const StepInputs& inputs, Modules& modules,
                 GraphBuilder& graph)
    : config_(config),
      inputs_(inputs),
      modules_(modules),
      graph_(graph),
      vocabulary_(read_size(config["vocab_size"], kMaxVocabulary)),
      layers_(read_size(config["num_hidden_layers"], kMaxLayers)),
      width_(read_size(config["hidden_size"], kMaxWidth)),
      heads_(read_size(config["num_attention_heads"], kMaxHeads)),
      kv_heads_(read_size(config["num_key_value_heads"], heads_, heads_)),
      head_size_(read_size(config["head_dim"], kMaxHeadSize, width_ / heads_)),
      epsilon_(static_cast<float>(read_positive(config["rms_norm_eps"], 1e-6))),
      activation_(read_activation(config["hidden_act"])) {
  refuse_unimplemented_fields(config);
  if (heads_ % kv_heads_ != 0) {
    config["num_key_value_heads"].refuse(text("a divisor of num_attention_heads, {}", heads_));
  }
  require(head_size_ % 2 == 0, "{}: expected an even size, found {}", config["head_dim"].where(),
          head_size_);
  rope_ = read_rope_table(config, head_size_);
  frequencies_ = modules.constant("rope.frequencies", rope_.frequencies);
}

ValueId Decoder::stack(const Branch& mix_tokens, const Branch& feed_forward) {
  ValueId x = modules_.embedding(kEmbedding, inputs_.ids, vocabulary_, width_);
  for (int64_t layer = 0; layer < layers_; ++layer) {
    graph_.set_scope(text("model.layers.{}", layer));
    const auto normed = [&](const char* norm) {
      return modules_.rms_norm(module_of(layer, norm), x, epsilon_);
    };
    x = graph_.add(x, mix_tokens(layer, normed("input_layernorm")));
    x = graph_.add(x, feed_forward(layer, normed("post_attention_layernorm")));
  }
  graph_.set_scope("");
  x = graph_.take_rows(modules_.rms_norm("model.norm", x, epsilon_), inputs_.logit_rows);
  return config_.get("tie_word_embeddings", false)
             ? modules_.tied_logits(kHead, kEmbedding, x, vocabulary_)
             : modules_.logits(kHead, x, vocabulary_);
}

ValueId Decoder::attention(int64_t layer, ValueId x, const AttentionOptions& options) {
  const std::string module = module_of(layer, "self_attn");
  const Dim tokens = graph_.type(x).shape.front();
  const auto project = [&](const char* part, int64_t heads) {
    return modules_.linear(text("{}.{}_proj", module, part), x, heads * head_size_,
                           options.qkv_bias);
  };
  const auto project_and_rotate = [&](const char* part, int64_t heads) {
    ValueId y = graph_.reshape(project(part, heads), {tokens, {heads}, {head_size_}});
    if (options.head_norms) y = modules_.rms_norm(text("{}.{}_norm", module, part), y, epsilon_);
    y = graph_.rope(y, inputs_.batch.positions, frequencies_, {.gain = rope_.gain});
    return graph_.reshape(y, {tokens, {heads * head_size_}});
  };
  const ValueId qkv = graph_.concat({project_and_rotate("q", heads_),
                                     project_and_rotate("k", kv_heads_), project("v", kv_heads_)});
  const ValueId mixed = graph_.attention(qkv, inputs_.batch,
                                         {.heads = static_cast<int32_t>(heads_),
                                          .kv_heads = static_cast<int32_t>(kv_heads_),
                                          .head_size = static_cast<int32_t>(head_size_),
                                          .scale = 1 / std::sqrt(static_cast<float>(head_size_)),
                                          .window = static_cast<int32_t>(options.window)});
  return modules_.linear(module + ".o_proj", mixed, width_, options.output_bias);
}

ValueId Decoder::mlp(int64_t layer, ValueId x, bool bias) {
  const std::string module = module_of(layer, "mlp");
  const int64_t inner = read_size(config_["intermediate_size"], kMaxWidth);
  const ValueId gate = modules_.linear(module + ".gate_proj", x, inner, bias);
  const ValueId up = modules_.linear(module + ".up_proj", x, inner, bias);
  return modules_.linear(module + ".down_proj", graph_.activate(gate, activation_, up), width_,
                         bias);
}

ValueId Decoder::mixture_of_experts(int64_t layer, ValueId x, Routing routing) {
  const std::string module = module_of(layer, "mlp");
  experts_ = read_size(
      config_[config_.has("num_local_experts") ? "num_local_experts" : "num_experts"], kMaxExperts);
  top_k_ = read_size(config_["num_experts_per_tok"], experts_);
  const int64_t inner = read_size(config_["moe_intermediate_size"], kMaxWidth);
  const ValueId router_logits = modules_.logits(module + ".gate", x, experts_);
  return modules_.experts(
      module + ".experts", x, router_logits, inner,
      {.activation = activation_, .routing = routing, .top_k = static_cast<int32_t>(top_k_)});
}

int64_t Decoder::sliding_window() const {
  const bool on = config_.get("use_sliding_window", false) && config_.has("sliding_window");
  return on ? read_size(config_["sliding_window"], kMaxContext) : 0;
}

int64_t Decoder::window_of(int64_t layer) const {
  const std::vector<Json> types = config_["layer_types"].items();
  const int64_t window = sliding_window();
  if (types.empty()) return layer >= config_.get<int64_t>("max_window_layers", 28) ? window : 0;
  if (std::ssize(types) < layers_) config_["layer_types"].refuse(text("{} entries", layers_));
  const auto type = types[layer].as<std::string>();
  if (type == "full_attention") return 0;
  if (type == "sliding_attention" && window != 0) return window;
  types[layer].refuse("full_attention, or sliding_attention with use_sliding_window");
}

Model Decoder::describe() const {
  return {.vocabulary = vocabulary_,
          .layers = layers_,
          .max_context = rope_.context,
          .experts = experts_,
          .experts_per_token = top_k_};
}

}  // namespace nybble::models
