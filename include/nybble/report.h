#pragma once

// What `explain` and the profilers return: plain data, for the caller to print.

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/context.h"

namespace nybble {

struct FormatReport {
  std::string format;
  int64_t weights = 0;     // How many arrays.
  int64_t parameters = 0;  // How many numbers.
  int64_t bytes = 0;       // As packed for the device, scales and padding included.
};

struct RejectionReport {
  std::string kernel;
  std::string reason;
};

struct OpReport {
  std::string name;     // "model.layers.0.mlp.down_proj"
  std::string op;       // "linear"
  std::string problem;  // Shapes and formats. Equal for ops that differ only in their weights.
  std::string kernel;
  std::string plan;         // Tiles and grid.
  double microseconds = 0;  // Estimated.
  std::vector<RejectionReport> rejected;
};

struct ProgramReport {
  DeviceInfo device;
  std::string activations;  // The mode in force; never "auto".
  std::vector<FormatReport> formats;
  int64_t weight_bytes = 0;
  int64_t scratch_bytes = 0;  // Activations and workspace.
  std::vector<OpReport> ops;  // In the order that they run.
};

struct ModelReport {
  std::string architecture;
  bool from_config =
      false;           // No weights were read: the formats are those that the configs declare.
  int64_t tokens = 0;  // The size of the step that `step` describes.
  ProgramReport step;
  int64_t max_context = 0;
  int64_t kv_bytes_per_token = 0;
  int64_t state_bytes_per_sequence = 0;  // Of recurrent layers; each step reads and writes it.
  // The unpadded weights and scales that one decoded token reads: its own experts, and one row of
  // the embedding table. It also reads kv_bytes_per_token for each token of context.
  int64_t weight_bytes_per_token = 0;
  int64_t bytes_per_expert = 0;  // Unpadded, over all layers; 0 for a dense model.

  // Of a split model, all the above describes rank 0, whose share is the largest.
  int ranks = 1;
  int64_t collectives = 0;                // In each step.
  int64_t exchanged_bytes_per_token = 0;  // What each rank sends in them, on a ring.
};

struct OpTime {
  std::string name;
  std::string op;
  std::string kernel;
  double microseconds = 0;   // Measured between events, so with the cost of a lone launch.
  int64_t experts_used = 0;  // For a mixture of experts: the distinct ones that the step chose.
};

}  // namespace nybble
