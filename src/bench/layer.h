#pragma once

// Times one linear or mixture-of-experts layer, routing included. A recorded run holds many layers,
// each with its own router logits, that rotate over copies of the weights too large for the cache
// together.

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/context.h"
#include "nybble/program.h"

namespace nybble::bench {

// Without experts, a linear layer from `hidden` to `intermediate`.
struct LayerShape {
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t experts = 0;
  int top_k = 0;
  Activation activation = Activation::none;
  bool gated = false;
  bool biases = false;

  bool routed() const { return experts != 0; }
};

// Figures are for one layer.
struct LayerResult {
  std::string activations;  // What the kernel really takes, whichever mode was asked for.
  std::string kernel;
  std::string plan;
  double microseconds = 0;  // The median over the replays.
  // The time to read `bytes`, or to do the arithmetic at a GPU's peak rate if that is more.
  double floor_microseconds = 0;
  bool compute_bound = false;
  double experts_touched = 0;  // Distinct ones; the mean over the layers.
  double hot_share = 0;        // Of all choices, those of the experts that a skew favours.
  double bytes = 0;            // The unpadded codes, scales and biases that are touched.
  double relative_error = 0;   // L2, of the first, middle and last token of the first layer.
  int layers = 0;
  int weight_copies = 0;
  int64_t weight_bytes = 0;    // Of all copies.
  bool may_fit_cache = false;  // The shape is so small that the floor does not bind.
  int replays = 0;
};

// Makes its weights once, on the first run, for all token counts.
class LayerBench {
 public:
  LayerBench(const LayerShape& shape, Format format, const std::string& device,
             const ProgramOptions& options);

  LayerResult run(int64_t tokens, bool skewed, double read_bytes_per_second) const;

 private:
  // A token whose right output is known. Every run holds the same ones.
  struct Probe {
    Tensor x;
    Tensor logits;
    std::vector<double> expected;
  };

  // Also counts the experts that they choose.
  std::vector<Tensor> make_inputs(int64_t tokens, bool skewed, LayerResult& result) const;
  double relative_error(const Tensor& output) const;

  LayerShape shape_;
  std::string device_;
  Context context_;
  DType dtype_;
  std::vector<MoeParameters> copies_;  // A linear layer has only `up`, `gate` and their biases.
  Program program_;
  std::vector<Probe> probes_;
};

}  // namespace nybble::bench
