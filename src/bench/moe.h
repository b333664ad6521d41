#pragma once

// Times one mixture-of-experts layer, routing included. A recorded run holds many layers, each with
// its own router logits, that rotate over copies of the weights too large for the cache together.

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/context.h"
#include "nybble/program.h"

namespace nybble::bench {

struct MoeShape {
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t experts = 0;
  int top_k = 0;
  Activation activation = Activation::silu;
  bool gated = true;
  bool biases = false;
};

// Figures are for one layer.
struct MoeResult {
  std::string activations;
  std::string kernel;
  std::string plan;
  double microseconds = 0;  // The median over the replays.
  // The time to read `bytes`, or to do the arithmetic at a GPU's peak rate if that is more.
  double floor_microseconds = 0;
  bool compute_bound = false;
  double experts_touched = 0;  // Distinct ones; the mean over the layers.
  double bytes = 0;            // Their unpadded codes, scales and biases.
  double relative_error = 0;   // L2, of the first, middle and last token of the first layer.
  int layers = 0;
  int weight_copies = 0;
  int64_t weight_bytes = 0;    // Of all copies.
  bool may_fit_cache = false;  // The shape is so small that the floor does not bind.
  int replays = 0;
};

// Makes its weights once, on the first run, for all token counts.
class MoeBench {
 public:
  MoeBench(const MoeShape& shape, Format format, const std::string& device,
           const ProgramOptions& options);

  MoeResult run(int64_t tokens, double read_bytes_per_second) const;

 private:
  // A token whose right output is known. Every run holds the same ones.
  struct Probe {
    Tensor x;
    Tensor logits;
    std::vector<double> expected;
  };

  double relative_error(const Tensor& output) const;

  MoeShape shape_;
  std::string device_;
  Context context_;
  DType dtype_;
  std::vector<MoeParameters> copies_;
  Program program_;
  std::vector<Probe> probes_;
};

}  // namespace nybble::bench
