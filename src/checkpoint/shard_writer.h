#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/output_folder.h"
#include "nybble/tensor.h"

namespace nybble {

struct TensorSpec {
  std::string name;
  std::string dtype;  // As safetensors spells it.
  Shape shape;

  int64_t bytes() const;
};

// Writes safetensors files and their index. Every tensor has its place from the start, so they can
// be filled piece by piece, in any order and from several threads.
class ShardWriter {
 public:
  static constexpr size_t kMaxShards = 900;  // All are open at once.

  // A tensor larger than `shard_bytes` gets a file to itself.
  ShardWriter(const OutputFolder& folder, std::vector<TensorSpec> tensors, int64_t shard_bytes);
  // Just one file, with this JSON object as its metadata. Tensors of equal width keep their order.
  ShardWriter(const std::string& path, std::vector<TensorSpec> tensors, std::string_view metadata);

  // `data` is contiguous, and goes `offset` bytes into the tensor.
  void write(const std::string& name, int64_t offset, const Tensor& data) const;
  void sync() const;

 private:
  struct Place {
    const OutputFile* file;
    int64_t offset;
    int64_t bytes;
  };

  void add_shard(const std::string& path, std::span<TensorSpec> tensors,
                 std::string_view metadata = R"({"format":"pt"})");

  std::deque<OutputFile> files_;
  std::map<std::string, Place> places_;
};

}  // namespace nybble
