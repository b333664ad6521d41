#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/shard_writer.h"
#include "checkpoint/stored_matrix.h"

namespace nybble {

// The tensors that will hold a matrix. A dialect fills this in, and one writer serves them all.
struct MatrixLayout {
  MatrixRef matrix;
  Scheme scheme;
  Packing packing = Packing::rows;
  TensorSpec codes;
  std::optional<TensorSpec> scales;        // One per tile of the scheme.
  std::optional<TensorSpec> tensor_scale;  // One for the whole stack.
  std::optional<TensorSpec> input_scale;
  std::optional<TensorSpec> shape;
  bool divides = false;  // Whether the tensor's and the input's scale are stored as reciprocals.

  std::vector<TensorSpec> tensors() const;
  // `rows` is all of matrix `index` of the stack.
  void write(const ShardWriter& shards, int64_t index, const Rows& rows) const;
  void write_input_scale(const ShardWriter& shards, float amax) const;
};

// One producer's way to store a model whose quantized matrices all have one scheme.
class DialectWriter {
 public:
  virtual ~DialectWriter() = default;

  virtual MatrixLayout lay_out(const MatrixRef& matrix) const = 0;
  // `which` is 'k' or 'v'.
  virtual TensorSpec kv_scale(const std::string& attention_module, char which) const = 0;
  // Writes config.json, and any file of the dialect's own.
  virtual void write_configs(const OutputFolder& folder, const Json& config,
                             const std::vector<std::string>& unquantized_modules,
                             bool fp8_kv_cache) const = 0;

  Scheme scheme;  // The nearest to the wanted one that the dialect can declare.
  DType scale_dtype = DType::f32;
  bool keeps_transposed_stacks = false;  // Other stacks are stored expert by expert.
};

std::unique_ptr<DialectWriter> modelopt_writer(const Scheme& wanted);
std::unique_ptr<DialectWriter> compressed_tensors_writer(const Scheme& wanted, DType model_dtype);

// The layout that the dialects start from: `weight`, `weight_scale` and `input_scale`.
MatrixLayout plain_layout(const MatrixRef& matrix, const Scheme& scheme, DType scale_dtype);

std::string stored_name(DType float_dtype);  // "BF16"
// Writes a tensor of one float.
void write_scalar(const ShardWriter& shards, const TensorSpec& tensor, float value);

// The `config_groups` and `kv_cache_scheme` of a `quantization_config`, as JSON.
std::string describe_groups(const Scheme& scheme, std::string_view more_fields = {});
std::string describe_kv_cache(bool fp8);

}  // namespace nybble
