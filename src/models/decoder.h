#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "models/modules.h"
#include "models/rope.h"

namespace nybble::models {

// Where a checkpoint keeps the decoder. The layers are `trunk`.layers.N.
struct Names {
  const char* trunk = "model";
  const char* head = "lm_head";
  const char* embedding = "embed_tokens";  // In the trunk.
  const char* final_norm = "norm";         // In the trunk.
};

enum class Rotary : uint8_t { none, halves, pairs };

struct AttentionOptions {
  const char* module = "self_attn";
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;        // An RMS norm of each query and key head, before the rotation.
  bool output_gate = false;       // Each head's rows of q_proj are followed by those of a gate.
  bool weightless_norms = false;  // Head norms without gains, after the rotation.
  bool sinks = false;
  Rotary rotary = Rotary::halves;
  bool partial_rotary = false;   // Whether the family reads `partial_rotary_factor`.
  std::optional<float> scale;    // If unset, 1 / sqrt(head size).
  std::optional<int32_t> chunk;  // Unset in a family that has no `attention_chunk_size`.
  AttentionOp op;                // The block fills in the sizes and the scale.
};

struct MlpOptions {
  std::string module = "mlp";
  int64_t width = 0;  // If 0, `intermediate_size`.
  bool bias = false;
  bool gated = true;
  std::optional<Activation> activation;  // If unset, `hidden_act`.
};

struct MoeOptions {
  std::string module = "mlp";
  const char* router = "gate";
  bool router_bias = false;
  ExpertOptions experts;                 // A width of 0 is `moe_intermediate_size`.
  std::optional<Activation> activation;  // If unset, `hidden_act`.
  MoeOp op;                              // The block fills in the activation and `top_k`.
  std::optional<MlpOptions> shared;      // Its module lies within this one.
  const char* shared_gate = nullptr;     // A module whose sigmoid weighs the shared expert.
  int64_t latent_width = 0;  // If not 0, the experts work between two projections, at this width.
  bool latent_bias = false;
};

// The blocks of a decoder with transformers' usual field and tensor names. They write plain ops,
// and leave all fusion to the passes.
class Decoder {
 public:
  // A residual branch, from the normalised stream to what is added to it.
  using Branch = std::function<ValueId(int64_t layer, ValueId x)>;

  // Of a multimodal config, it reads the `text_config`.
  Decoder(const Json& config, const Names& names, const StepInputs& inputs, Modules& modules,
          GraphBuilder& graph);

  // The usual whole: the embedding, `layers` and the logits.
  ValueId stack(const Branch& mix_tokens, const Branch& feed_forward);
  ValueId embed();
  // All layers, with these two branches each.
  ValueId layers(ValueId x, const Branch& mix_tokens, const Branch& feed_forward);
  // x + branch(norm(x))
  ValueId residual(int64_t layer, ValueId x, const char* norm, const Branch& branch);
  // The last norm and the head, whose result is multiplied by `scale`.
  ValueId logits(ValueId x, double scale = 1);

  ValueId attention(int64_t layer, ValueId x, const AttentionOptions& options);
  ValueId mlp(int64_t layer, ValueId x, const MlpOptions& options = {});
  ValueId mixture_of_experts(int64_t layer, ValueId x, const MoeOptions& options);
  // Turns the first `rotated` elements of each head of x [T, heads, D].
  ValueId rotate(ValueId x, int64_t rotated, Rotary rotary);
  const RopeTable& rope_table(int64_t rotated);
  ValueId scaled(ValueId x, double factor);

  // `sliding_window` if `use_sliding_window` is on, else 0.
  int32_t sliding_window() const;
  // The window that `layer_types` gives the layer, or without that list, `max_window_layers`.
  int32_t window_of(int64_t layer) const;
  // Whether `layer_types` gives the layer this type rather than full attention.
  bool is_local(int64_t layer, std::string_view type, bool without_list) const;
  // The layer's entry of a list with one for each layer; null if the list is missing or empty.
  Json of_layer(std::string_view list, int64_t layer) const;

  // The full name of a part of a layer: "model.layers.3.mlp".
  std::string module(int64_t layer, std::string_view part) const;
  const Json& config() const { return config_; }
  Modules& modules() const { return modules_; }
  GraphBuilder& graph() const { return graph_; }
  const RaggedBatch& batch() const { return inputs_.batch; }
  int64_t layer_count() const { return layers_; }
  int64_t width() const { return width_; }
  float epsilon() const { return epsilon_; }
  // The sizes of what has been built.
  Model describe() const;

 private:
  std::string in_trunk(std::string_view part) const;
  AttentionOp attention_op(const AttentionOptions& options) const;
  Activation activation_or_default(std::optional<Activation> activation) const;

  Json config_;
  Names names_;
  StepInputs inputs_;
  Modules& modules_;
  GraphBuilder& graph_;

  bool tied_;
  int64_t vocabulary_;
  int64_t layers_;
  int64_t width_;
  float epsilon_;
  int64_t experts_ = 0;
  int64_t top_k_ = 0;
  std::optional<RopeTable> rope_;  // Made at the first rotation, and the same for all.
  WeightId frequencies_ = kAbsent;
};

}  // namespace nybble::models
