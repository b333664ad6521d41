#pragma once

// The single-threaded inner loops, which are compiled once per instruction set. The kernels divide
// the work among threads and call these.

#include <array>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/layout.h"
#include "graph/ops/attention.h"
#include "graph/ops/recurrent.h"
#include "nybble/options.h"

namespace nybble::cpu {

// The rows that meet a panel together. Their sums stay in the first-level cache.
constexpr int64_t kTileRows = 64;

// What a product's inputs are rounded to.
enum class Precision : uint8_t { f32, bf16, int8 };

constexpr const char* name_of(Precision precision) {
  return std::array{"f32", "bf16", "int8"}[static_cast<int>(precision)];
}

// The columns in a 32-bit word.
constexpr int64_t word_columns(Precision precision) { return 1 << static_cast<int>(precision); }

// A block of one row's activations, quantized for integer dot products.
struct Int8Block {
  std::array<int8_t, kBlockColumns> codes;
  // Unsigned weights add a multiple of the codes' sum to the dot product of each
  // weight group in the block. These take it away again.
  std::array<int32_t, 2> corrections;
  float scale;
  float code_sum;  // For the weights' zero points.
};

// One matrix product and its epilogue.
struct Projection {
  PanelShape panel;
  int64_t outputs = 0;
  bool gated = false;
  Activation activation = Activation::none;
  Precision inputs = Precision::f32;

  int64_t panel_outputs() const { return gated ? kGateRows : kPanelRows; }
  int64_t panels() const { return (outputs + panel_outputs() - 1) / panel_outputs(); }
  int64_t staged_row_bytes() const {
    return panel.blocks * (inputs == Precision::int8 ? int64_t{sizeof(Int8Block)}
                                                     : kBlockColumns * 4 / word_columns(inputs));
  }
};

// Copies some blocks of an input row into a tile, padded and in the main loop's order.
struct StageTask {
  const float* x;
  const float* next_x;  // Fetched meanwhile.
  float factor;
  int64_t first_block;
  int64_t end_block;
  std::byte* tile;
  int64_t tile_rows;
  int64_t row;
};

// A tile times a panel. The biases and `y` start at the panel's first output.
struct PanelTask {
  const std::byte* tile;
  int64_t tile_rows;
  const std::byte* panel;
  int64_t outputs;
  const float* bias;
  const float* gate_bias;
  float* y;
};

// The queries that go through the cache together.
constexpr int64_t kTileQueries = 32;

// The largest head whose page can be widened or transposed on the stack.
constexpr int64_t kMaxStagedHeadSize = 640;

// One head's part of a page holds keys [size / 2][token][2], then values [token / 2][size][2]: in
// both products, a lane is an output. A query's partial result holds the weighted sum of values,
// padded to whole vectors, then its largest score and the sum of its weights.
struct HeadShape {
  AttentionOp op;
  int64_t size = 0;
  int64_t group = 0;  // Query heads per key head.
  // Of the queries and the softmax's weights. bf16 takes heads up to kMaxStagedHeadSize.
  Precision precision = Precision::f32;

  // Whether a page differs from the bf16 keys and values that the products read.
  bool is_staged() const { return op.fp8_cache || op.keys_are_values; }
  int64_t part_bytes() const { return op.page_bytes() / op.kv_heads; }
  int64_t largest_index() const { return (size + 31) / 32 * 32; }
  int64_t total_index() const { return largest_index() + 1; }
  int64_t partial_stride() const { return largest_index() + 16; }

  int64_t first_visible(int64_t position) const {
    return op.first_visible(static_cast<int32_t>(position));
  }
};

// Consecutive queries, numbered position * group + head, against some positions, for each of some
// key heads. The addresses are the first key head's.
struct AttendTask {
  int64_t kv_heads;
  int64_t queries_per_kv_head;  // From one's queries and partial results to the next one's.
  const float* queries;
  int64_t first_query;
  int64_t query_count;
  const std::byte* cache;  // In page 0.
  const int32_t* pages;
  int64_t first_key;
  int64_t end_key;
  float* partials;
};

// A token's key and value, on their way into one head's part of a page.
struct CacheTask {
  const float* key;
  const float* value;  // Null if the keys are the values.
  int64_t slot;
  std::byte* part;
};

// One query's partial results, over the parts of its context.
struct MergeTask {
  const float* partials;
  int64_t parts;
  int64_t part_stride;
  float sink;
  float* y;
};

// One row of RecurrentOp's convolution and SiLU. A null row or bias stands for zeros.
struct ConvolveTask {
  std::array<const float*, kConvolutionTaps> rows;
  const float* filters;
  const float* bias;
  int64_t channels;
  float* y;
};

constexpr int64_t kStripValues = 32;

// One token's update and reading of a strip [key_size][width] of a head's state.
struct AdvanceTask {
  bool delta;
  int64_t key_size;
  int64_t width;  // At most kStripValues.
  float skip;
  const float* from;
  float* to;  // May be `from`.
  float decay;
  float strength;
  const float* query;
  const float* key;
  const float* value;
  float* y;
};

// y [rows][columns] = a [rows][depth] . b [depth][columns], or with `adds`, y plus that. Each row
// of b is read up to a multiple of 16 columns.
struct DenseProduct {
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_stride;
  float* y;
  int64_t y_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool adds = false;
};

// What a threshold on logits keeps.
struct Tally {
  int64_t count = 0;
  double weight = 0;
  float smallest_kept = 0;
  float largest_dropped = 0;
};

struct Routines {
  void (*stage)(const Projection& projection, const StageTask& task);
  void (*multiply)(const Projection& projection, const PanelTask& task);
  void (*cache)(const HeadShape& head, const CacheTask& task);
  void (*attend)(const HeadShape& head, const AttendTask& task);
  void (*merge)(const HeadShape& head, const MergeTask& task);
  void (*convolve)(const ConvolveTask& task);
  void (*advance)(const AdvanceTask& task);

  // `gain` and `up` may be null, and `y` may be `x`.
  void (*rms_norm)(const float* x, const float* gain, float epsilon, int64_t count, float* y);
  void (*activate)(Activation activation, const float* x, const float* up, int64_t count, float* y);

  float (*largest)(const float* x, int64_t count);  // NaN if any is.
  // y = exp((x - shift) / divisor)
  void (*exponentiate)(const float* x, float shift, float divisor, int64_t count, float* y);
  Tally (*tally)(const float* logits, const float* weights, float threshold, int64_t count);

  // Reads memory as fast as it can, in equal streams of whole pages.
  uint32_t (*checksum)(const std::byte* memory, int64_t bytes, int64_t streams);

  void (*multiply_dense)(const DenseProduct& task);
  // y = exp(x - shift), and `y` may be `x`.
  float (*exponentiate_and_sum)(const float* x, float shift, int64_t count, float* y);
};

}  // namespace nybble::cpu
