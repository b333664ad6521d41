#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/stored_matrix.h"

namespace nybble {

// One producer's way to describe and store quantized weights.
class Dialect {
 public:
  virtual ~Dialect() = default;

  // What the config allows a module to be, likeliest first. None if it leaves it unquantized.
  virtual std::vector<Scheme> schemes(const std::string& module) const = 0;
  // Throws if the tensors do not fit the scheme.
  virtual StoredMatrix locate(const TensorMap& tensors, const MatrixRef& matrix,
                              const Scheme& scheme) const = 0;

  std::string origin;  // The config that it was read from, for errors.
  bool quantizes_weights = true;
  std::optional<Format> kv_cache_format;
};

// `hf_quant_config` is null without that file. Gives null if neither declares any quantization.
std::unique_ptr<Dialect> read_dialect(const Json& config, const Json& hf_quant_config);

// Each reads its own section of the config.
std::unique_ptr<Dialect> read_modelopt(const Json& section);
std::unique_ptr<Dialect> read_compressed_tensors(const Json& section);
std::unique_ptr<Dialect> read_gpt_oss(const Json& section);
std::unique_ptr<Dialect> read_block_fp8(const Json& section);

// What the dialects share.

// "a.b" for "a.b.weight". Stacked experts have no such suffix, and are their own module.
std::string module_of(const std::string& name);
// "a.b.weight_scale" for "a.b.weight", and "experts.up_weight_scale" for "experts.up".
std::string sibling_of(const std::string& name, std::string_view part);
bool is_embedding(std::string_view module);
// As safetensors spells it, unless a dialect packs the codes into words.
const char* dtype_of_codes(Element element);
// What a stored input scale is multiplied by to give the largest magnitude that it allows.
float largest_scaled_code(Format format);

std::string upper_case(const Json& word);
// A group's columns, which must be a multiple of `unit`.
int64_t parse_group_size(const Json& size, int64_t unit);
// Sets the scheme's tile from [rows, columns].
void parse_block_size(const Json& sizes, Scheme& scheme);
// From a name such as "FP8", or from {"type": "float", "num_bits": 8}.
std::optional<Format> parse_kv_cache_format(const Json& declared);

const StoredTensor& expect_tensor(const TensorMap& tensors, const std::string& name,
                                  std::initializer_list<std::string_view> dtypes,
                                  const Shape& shape);
// A matrix whose codes are packed along its columns, and transposed if the matrix is.
StoredMatrix locate_codes(const TensorMap& tensors, const std::string& name,
                          const MatrixRef& matrix, const Scheme& scheme);
// The scales of the scheme's tiles, or the one of a whole tensor.
void locate_scales(const TensorMap& tensors, const std::string& name, StoredMatrix& stored);
// One scale, or one per matrix. With `divides`, what is stored is its reciprocal.
void read_tensor_scales(const TensorMap& tensors, const std::string& name, bool divides,
                        StoredMatrix& stored);

}  // namespace nybble
