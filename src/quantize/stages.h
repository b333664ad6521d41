#pragma once

// Runs a model on calibration text one residual block at a time, so that only that block's weights
// and the stream between blocks are ever in memory.

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "models/model.h"
#include "nybble/generation.h"
#include "quantize/matrix.h"
#include "runtime/backend.h"

namespace nybble::quantizer {

struct Machine {
  int threads = 1;
  std::shared_ptr<Backend> backend;  // Null without calibration.
  std::span<const KernelEntry> kernels;
};

// A forward pass over one whole sequence, before any fusion.
struct SequenceGraph {
  Graph graph;  // Every weight is in the format that it is stored in.
  models::Model model;
  std::set<WeightId> quantizable;  // Those that the model would quantize as it loads.
};

SequenceGraph build_sequence_graph(const Checkpoint& checkpoint);

// A run of nodes. Besides the graph's inputs, one value enters it and one leaves.
struct Stage {
  size_t first_node = 0;
  size_t end_node = 0;
  ValueId input = kAbsent;  // The first stage has none.
  ValueId output = kAbsent;
};

std::vector<Stage> cut_into_stages(const Graph& graph);

class StageRunner {
 public:
  // Gets a sequence's tapped values, each as [tokens, width].
  using Observer = std::function<void(std::vector<Matrix>& tapped)>;

  // All arguments must outlive the runner.
  StageRunner(const SequenceGraph& model, std::span<const TokenIds> sequences,
              const Machine& machine);

  // Takes the stages in order.
  void run(const Stage& stage, std::span<const ValueId> taps, const Observer& observe);

 private:
  const SequenceGraph& model_;
  std::span<const TokenIds> sequences_;
  const Machine& machine_;
  std::vector<Tensor> streams_;  // By sequence.
  int64_t pages_ = 0;
};

}  // namespace nybble::quantizer
