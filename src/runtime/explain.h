#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/compiled_graph.h"
#include "runtime/state.h"

namespace nybble {

struct ExplainedWeight {
  std::string name;  // Of an interleaved pair, both.
  Format format = Format::fp32;
  std::string encoding;
  Shape shape;  // [matrices, rows, columns]; a pair counts the rows of both.
  std::string layout;
  int64_t bytes = 0;    // As packed.
  bool shared = false;  // An earlier node holds the same array, so leave it out of sums.
};

struct ExplainedNode {
  std::string name;
  std::string op;
  std::vector<Shape> outputs;
  std::vector<ExplainedWeight> weights;
  std::string kernel;
  std::string summary;
  double microseconds = 0;  // Estimated.
  std::vector<RejectedKernel> rejected;
};

struct Explanation {
  Device device;
  ActivationMode activations = ActivationMode::full;
  std::vector<ExplainedNode> nodes;  // Those that launch a kernel.
  int64_t weight_bytes = 0;
  int64_t activation_bytes = 0;  // The arena and the counters.
  StateAmounts state_unit_bytes;
};

// What a run at these sizes would do, and why.
Explanation explain(const CompiledGraph& compiled, const Sizes& sizes);

}  // namespace nybble
