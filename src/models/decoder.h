#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "models/modules.h"
#include "models/rope.h"

namespace nybble::models {

struct AttentionOptions {
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;  // An RMS norm of each query and key head, before the rotation.
  int64_t window = 0;
};

// The blocks of a decoder with transformers' usual field and tensor names. They write plain ops,
// and leave all fusion to the passes.
class Decoder {
 public:
  // A residual branch, from the normalised stream to what is added to it.
  using Branch = std::function<ValueId(int64_t layer, ValueId x)>;

  Decoder(const Json& config, const StepInputs& inputs, Modules& modules, GraphBuilder& graph);

  // The embedding, the layers with these two branches each, the last norm and the head.
  ValueId stack(const Branch& mix_tokens, const Branch& feed_forward);

  ValueId attention(int64_t layer, ValueId x, const AttentionOptions& options);
  ValueId mlp(int64_t layer, ValueId x, bool bias = false);
  ValueId mixture_of_experts(int64_t layer, ValueId x, Routing routing);

  // `sliding_window` if `use_sliding_window` is on, else 0.
  int64_t sliding_window() const;
  // The window that `layer_types` gives the layer, or without that list, `max_window_layers`.
  int64_t window_of(int64_t layer) const;

  const Json& config() const { return config_; }
  // The sizes of what has been built.
  Model describe() const;

 private:
  Json config_;
  StepInputs inputs_;
  Modules& modules_;
  GraphBuilder& graph_;

  int64_t vocabulary_;
  int64_t layers_;
  int64_t width_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_size_;
  float epsilon_;
  Activation activation_;
  int64_t experts_ = 0;
  int64_t top_k_ = 0;
  RopeTable rope_;
  WeightId frequencies_ = kAbsent;
};

}  // namespace nybble::models
