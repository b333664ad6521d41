#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "formats/weight.h"

namespace nybble {

// How a checkpoint quantizes a layer's input, in the terms of the graph's quantize op.
struct InputQuantization {
  Format format = Format::fp8;
  float amax = 0;  // The calibrated largest magnitude; 0 for scales taken from each row.
  // If not empty, the above stands in for something missing or unusable. Whoever does quantize the
  // input this way owes the user this line.
  std::string substitution;
};

// value = code * scale. Unset where the checkpoint stores none.
struct KvScales {
  std::optional<float> key;
  std::optional<float> value;
};

// A model's folder: its configs, and its matrices in whichever dialect they are stored. Tensors go
// by the names that they have when unquantized.
class Checkpoint {
 public:
  // Maps the weights and checks their headers.
  static Checkpoint open(const std::string& folder);
  // Needs only the configs. Each matrix has the format that they declare. If they declare none,
  // `format` applies to all but embeddings, routers and the output head, which spares generating
  // 16-bit weights only to quantize them.
  static Checkpoint random(const std::string& folder, std::optional<Format> format = {},
                           uint64_t seed = 0);

  const Json& config() const;
  const Json& generation_config() const;  // Null without the file.
  bool is_random() const;
  bool is_quantized() const;  // Whether the configs declare quantized weights.

  // Random weights have no tensors to list.
  bool has(const std::string& name) const;
  std::vector<std::string> names() const;  // As stored, scales included; sorted.
  // The weights and biases whose names start with `prefix`, and that nobody has asked about yet.
  std::vector<std::string> unused(const std::string& prefix) const;
  std::shared_ptr<const WeightSource> weights() const;

  // Unset for a layer that takes its input in 16 bits.
  std::optional<InputQuantization> input_quantization(const MatrixRef& matrix) const;
  // A vector that the layer's input must be multiplied by first, whatever its precision (AWQ).
  std::optional<MatrixRef> pre_quant_scale(const MatrixRef& matrix) const;

  std::optional<Format> kv_cache_format() const;
  KvScales kv_scales(const std::string& attention_module) const;

 private:
  struct State;
  explicit Checkpoint(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace nybble
