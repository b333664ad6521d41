#pragma once

// Makes quantized checkpoints, and measures what they lose.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "nybble/export.h"
#include "nybble/format.h"
#include "nybble/generation.h"

namespace nybble {

class LLM;

// Called on the caller's thread. It may throw to stop the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

struct QuantizeOptions {
  Format format = Format::nvfp4;
  std::string method = "auto";   // auto, max, search or gptq
  std::string dialect = "auto";  // auto, modelopt or compressed-tensors
  // Module names, globs, or regular expressions after "re:". Each covers its module's children.
  std::vector<std::string> exclude;
  bool only_experts = false;
  std::vector<TokenIds> calibration;
  bool weight_only = false;  // Keeps 16-bit activations, even with calibration.
  bool fp8_kv_cache = false;
  int64_t shard_bytes = 5'000'000'000;
  std::string device = "auto";  // Where calibration runs the model.
  int threads = 0;
  Progress progress;
};

struct QuantizeReport {
  struct Matrix {
    std::string module;
    int64_t bytes = 0;
    double relative_error = 0;  // The norm of the change in its weights, over their norm.
  };
  struct Kept {
    std::string name;
    std::string dtype;
    int64_t bytes = 0;
    std::string reason;
  };

  std::string method;
  std::string dialect;
  int64_t group = 0;  // Columns per scale; 0 for a row or more.
  std::optional<Format> activations;
  int64_t source_bytes = 0;
  std::vector<Matrix> quantized;  // In the order of the forward pass.
  std::vector<Kept> kept;
  std::vector<std::string> unreached_experts;
};

// Writes a quantized copy of the model in `folder` to `output`, which must be new or empty.
NYBBLE_API QuantizeReport quantize_model(const std::string& folder, const std::string& output,
                                         const QuantizeOptions& options);

// Means over every token that follows another. All but the first two need a base model.
struct Quality {
  int64_t tokens = 0;
  double perplexity = 0;
  double base_perplexity = 0;
  double kl = 0;  // KL(base, model), in nats.
  double top1_agreement = 0;
};

// `base` may be null.
NYBBLE_API Quality evaluate_model(LLM& model, LLM* base, const std::vector<TokenIds>& sequences,
                                  const Progress& progress = {});

}  // namespace nybble
