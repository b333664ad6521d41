#include "models/decoder.h"

#include <cmath>
#include <vector>

#include "core/error.h"
#include "models/config.h"

namespace nybble::models {

Decoder::Decoder(const Json& config, const Names& names, const StepInputs& inputs, Modules& modules,
                 GraphBuilder& graph)
    : config_(config.has("text_config") ? config["text_config"] : config),
      names_(names),
      inputs_(inputs),
      modules_(modules),
      graph_(graph),
      tied_(config_.get("tie_word_embeddings", config.get("tie_word_embeddings", false))),
      vocabulary_(read_size(config_["vocab_size"], kMaxVocabulary)),
      layers_(read_size(config_["num_hidden_layers"], kMaxLayers,
                        std::ssize(config_["layers_block_type"].items()))),
      width_(read_size(config_["hidden_size"], kMaxWidth)),
      epsilon_(static_cast<float>(
          read_positive(first_of(config_, {"rms_norm_eps", "layer_norm_epsilon"}), 1e-6))) {
  refuse_unimplemented_fields(config_);
}

ValueId Decoder::stack(const Branch& mix_tokens, const Branch& feed_forward) {
  return logits(layers(embed(), mix_tokens, feed_forward));
}

ValueId Decoder::embed() {
  return modules_.embedding(in_trunk(names_.embedding), inputs_.ids, vocabulary_, width_);
}

ValueId Decoder::layers(ValueId x, const Branch& mix_tokens, const Branch& feed_forward) {
  for (int64_t layer = 0; layer < layers_; ++layer) {
    x = residual(layer, x, "input_layernorm", mix_tokens);
    x = residual(layer, x, "post_attention_layernorm", feed_forward);
  }
  return x;
}

ValueId Decoder::residual(int64_t layer, ValueId x, const char* norm, const Branch& branch) {
  graph_.set_scope(in_trunk(text("layers.{}", layer)));
  return graph_.add(x, branch(layer, modules_.rms_norm(module(layer, norm), x, epsilon_)));
}

ValueId Decoder::logits(ValueId x, double scale) {
  graph_.set_scope("");
  x = modules_.rms_norm(in_trunk(names_.final_norm), x, epsilon_);
  x = scaled(graph_.take_rows(x, inputs_.logit_rows), scale);
  return tied_ ? modules_.tied_logits(names_.head, in_trunk(names_.embedding), x, vocabulary_)
               : modules_.logits(names_.head, x, vocabulary_);
}

AttentionOp Decoder::attention_op(const AttentionOptions& options) const {
  AttentionOp op = options.op;
  const Json kv_heads = config_["num_key_value_heads"];
  op.heads = static_cast<int32_t>(read_size(config_["num_attention_heads"], kMaxHeads));
  op.kv_heads = static_cast<int32_t>(read_size(kv_heads, op.heads, op.heads));
  op.head_size =
      static_cast<int32_t>(read_size(config_["head_dim"], kMaxHeadSize, width_ / op.heads));
  if (op.heads % op.kv_heads != 0) {
    kv_heads.refuse(text("a divisor of num_attention_heads, {}", op.heads));
  }
  require(op.head_size % 2 == 0, "{}: expected an even size, found {}", config_["head_dim"].where(),
          op.head_size);
  op.chunk = options.chunk.value_or(0);
  if (op.chunk != 0) op.window = op.chunk;  // Hides no more, and lets the engine free older pages.
  if (!options.chunk && config_.has("attention_chunk_size")) {
    config_["attention_chunk_size"].refuse("null, since this family has no chunks");
  }
  op.scale = options.scale.value_or(1 / std::sqrt(static_cast<float>(op.head_size)));
  return op;
}

ValueId Decoder::attention(int64_t layer, ValueId x, const AttentionOptions& options) {
  const std::string name = module(layer, options.module);
  const AttentionOp op = attention_op(options);
  const Dim tokens = graph_.type(x).shape.front();
  const auto project = [&](const char* part, int64_t heads) {
    return modules_.linear(text("{}.{}_proj", name, part), x, heads * op.head_size,
                           options.qkv_bias);
  };
  const auto half_of_q = [&](int64_t half) {
    const HeadRows rows{op.heads, int64_t{2} * op.head_size, half * op.head_size, op.head_size};
    return modules_.linear(name + ".q_proj", x, rows, options.qkv_bias);
  };
  const auto project_and_rotate = [&](const char* part, int64_t heads) {
    ValueId y = options.output_gate && *part == 'q' ? half_of_q(0) : project(part, heads);
    if (!options.head_norms && options.rotary == Rotary::none) return y;
    y = graph_.reshape(y, {tokens, {heads}, {op.head_size}});
    if (options.head_norms) y = modules_.rms_norm(text("{}.{}_norm", name, part), y, epsilon_);
    const int64_t rotated = rotated_size(config_, op.head_size, options.partial_rotary);
    if (options.weightless_norms) {
      // A rotation only multiplies a head's length by its gain, so the norm can come first.
      const float gain = rope_table(rotated).gain;
      y = graph_.rms_norm(y, modules_.filled(op.head_size, 1 / gain), epsilon_ / (gain * gain));
    }
    y = rotate(y, rotated, options.rotary);
    return graph_.reshape(y, {tokens, {heads * op.head_size}});
  };
  const ValueId qkv =
      graph_.concat({project_and_rotate("q", op.heads), project_and_rotate("k", op.kv_heads),
                     project("v", op.kv_heads)});
  ValueId mixed = modules_.attention(name, qkv, inputs_.batch, op, options.sinks);
  if (options.output_gate) mixed = graph_.sigmoid_gate(mixed, half_of_q(1));
  return modules_.linear(name + ".o_proj", mixed, width_, options.output_bias);
}

Activation Decoder::activation_or_default(std::optional<Activation> activation) const {
  return activation ? *activation : read_activation(config_["hidden_act"]);
}

ValueId Decoder::mlp(int64_t layer, ValueId x, const MlpOptions& options) {
  const std::string name = module(layer, options.module);
  const int64_t inner =
      options.width != 0 ? options.width : read_size(config_["intermediate_size"], kMaxWidth);
  const Activation activation = activation_or_default(options.activation);
  const auto project = [&](const char* part) {
    return modules_.linear(name + part, x, inner, options.bias);
  };
  const ValueId first = project(options.gated ? ".gate_proj" : ".up_proj");
  const ValueId y =
      graph_.activate(first, activation, options.gated ? project(".up_proj") : kAbsent);
  return modules_.linear(name + ".down_proj", y, width_, options.bias);
}

ValueId Decoder::mixture_of_experts(int64_t layer, ValueId x, const MoeOptions& options) {
  const std::string name = module(layer, options.module);
  experts_ = read_size(first_of(config_, {"num_experts", "num_local_experts", "n_routed_experts"}),
                       kMaxExperts);
  top_k_ = read_size(config_["num_experts_per_tok"], experts_);
  MoeOp op = options.op;
  op.top_k = static_cast<int32_t>(top_k_);
  op.activation = activation_or_default(options.activation);
  ExpertOptions experts = options.experts;
  if (experts.width == 0) experts.width = read_size(config_["moe_intermediate_size"], kMaxWidth);

  const ValueId router_logits =
      modules_.logits(text("{}.{}", name, options.router), x, experts_, options.router_bias);
  const auto latent = [&](const char* part, ValueId y, int64_t outputs) {
    if (options.latent_width == 0) return y;
    return modules_.linear(name + part, y, outputs, options.latent_bias);
  };
  ValueId routed = latent(".fc1_latent_proj", x, options.latent_width);
  routed = modules_.experts(name, routed, router_logits, experts, op);
  routed = latent(".fc2_latent_proj", routed, width_);
  if (!options.shared) return routed;
  MlpOptions shared = *options.shared;
  shared.module = text("{}.{}", options.module, shared.module);
  ValueId y = mlp(layer, x, shared);
  if (options.shared_gate != nullptr) {
    y = graph_.sigmoid_gate(y, modules_.logits(text("{}.{}", name, options.shared_gate), x, 1));
  }
  return graph_.add(routed, y);
}

ValueId Decoder::rotate(ValueId x, int64_t rotated, Rotary rotary) {
  if (rotary == Rotary::none) return x;
  const RopeOp op{.pairs = rotary == Rotary::pairs, .gain = rope_table(rotated).gain};
  return graph_.rope(x, inputs_.batch.positions, frequencies_, op);
}

const RopeTable& Decoder::rope_table(int64_t rotated) {
  if (!rope_) {
    rope_ = read_rope_table(config_, rotated);
    frequencies_ = modules_.constant("rope.frequencies", rope_->frequencies);
  }
  return *rope_;
}

ValueId Decoder::scaled(ValueId x, double factor) {
  if (factor == 1) return x;
  const WeightId factors = modules_.filled(graph_.type(x).shape.back().factor, factor);
  return graph_.binary_constant(BinaryOp::Kind::multiply, x, factors);
}

int32_t Decoder::sliding_window() const {
  const bool on = config_.get("use_sliding_window", false) && config_.has("sliding_window");
  return on ? read_span(config_["sliding_window"]) : 0;
}

int32_t Decoder::window_of(int64_t layer) const {
  const int32_t window = sliding_window();
  const bool late = layer >= config_.get<int64_t>("max_window_layers", 28);
  if (!is_local(layer, "sliding_attention", window != 0 && late)) return 0;
  if (window == 0)
    of_layer("layer_types", layer).refuse("full_attention without use_sliding_window");
  return window;
}

bool Decoder::is_local(int64_t layer, std::string_view type, bool without_list) const {
  const Json listed = of_layer("layer_types", layer);
  if (listed.is_null()) return without_list;
  const auto name = listed.as<std::string>();
  if (name != type && name != "full_attention") listed.refuse(text("full_attention or {}", type));
  return name == type;
}

Json Decoder::of_layer(std::string_view list, int64_t layer) const {
  const std::vector<Json> entries = config_[list].items();
  if (entries.empty()) return {};
  if (std::ssize(entries) < layers_) config_[list].refuse(text("{} entries", layers_));
  return entries[layer];
}

std::string Decoder::in_trunk(std::string_view part) const {
  return text("{}.{}", names_.trunk, part);
}

std::string Decoder::module(int64_t layer, std::string_view part) const {
  return in_trunk(text("layers.{}.{}", layer, part));
}

Model Decoder::describe() const {
  return {.vocabulary = vocabulary_,
          .layers = layers_,
          .max_context = rope_ ? rope_->context : read_span(config_["max_position_embeddings"]),
          .experts = experts_,
          .experts_per_token = top_k_};
}

}  // namespace nybble::models
