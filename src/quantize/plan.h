#pragma once

// What is quantized and what is kept, worked out from the model's graph, so that no family needs
// code of its own.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/dialect_writer.h"
#include "nybble/quantize.h"
#include "quantize/stages.h"

namespace nybble::quantizer {

constexpr const char* kVectorsReason = "norms, biases and other vectors";

// One matrix to quantize.
struct Part {
  Weight source;
  MatrixRef target;   // Its name and shape in the output; a stack only where the dialect keeps one.
  int64_t index = 0;  // In that stack.
};

// Matrices with one input, which engines fuse. They share a global scale.
using FusedGroup = std::vector<Part>;

// A linear layer and those fused with it, or the experts of a mixture.
struct Job {
  size_t node = 0;
  std::vector<FusedGroup> ups;    // One, or one for each expert.
  std::vector<FusedGroup> downs;  // One for each expert.
  std::string experts_module;
};

// An expert's bias, cut out of a stack.
struct Bias {
  TensorSpec target;
  Weight source;
};

struct Plan {
  std::vector<Job> jobs;  // In the order of the nodes.
  std::vector<Bias> biases;
  std::map<std::string, std::string> kept;  // The tensors that are copied, and why.
  std::vector<std::string> unquantized_modules;
  std::map<size_t, std::string> attention_modules;  // By node; those that can store KV scales.
};

Plan make_plan(const SequenceGraph& model, const TensorMap& tensors, const QuantizeOptions& options,
               const DialectWriter& dialect);

// The largest usual group that cuts the rows of all the model's matrices evenly, or the smallest.
int32_t fitting_int4_group(const SequenceGraph& model);

// One expert's share of a weight of the mixture.
Weight weight_of_expert(const Weight& stack, int64_t expert, int64_t experts);

}  // namespace nybble::quantizer
