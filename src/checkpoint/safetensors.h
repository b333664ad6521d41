#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "nybble/tensor.h"

namespace nybble {

class Json;

// A tensor in a safetensors file, known to lie inside it.
struct StoredTensor {
  std::string name;
  std::string dtype;  // As the file spells it: "BF16", "F8_E4M3".
  Shape shape;
  std::shared_ptr<const MappedFile> file;
  int64_t offset = 0;
  int64_t bytes = 0;

  std::optional<DType> float_dtype() const;  // Unset unless F32, F16 or BF16.
  int64_t element_bytes() const;             // For whole-byte types.
  std::string describe() const;              // "BF16 [64, 128]"

  // Some of its elements as bytes: a view of the file, unless they are misaligned there.
  Tensor elements(int64_t first, int64_t count) const;
  std::vector<float> floats() const;  // All its values, for a small tensor of a float type.
};

// 0 for a type that safetensors does not define.
int bits_of_dtype(std::string_view dtype);

using TensorMap = std::map<std::string, StoredTensor>;

const StoredTensor* find_tensor(const TensorMap& tensors, const std::string& name);

// Maps one file and checks its header; reads no data.
TensorMap read_safetensors(const std::string& path, Json* metadata = nullptr);

// The same for a model's folder, sharded or not.
TensorMap read_shards(const std::string& folder);

}  // namespace nybble
