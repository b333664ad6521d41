#include "checkpoint/shard_writer.h"

#include <algorithm>
#include <functional>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "core/error.h"
#include "core/numeric.h"

namespace nybble {

int64_t TensorSpec::bytes() const { return element_count(shape) * bits_of_dtype(dtype) / 8; }

ShardWriter::ShardWriter(const OutputFolder& folder, std::vector<TensorSpec> tensors,
                         int64_t shard_bytes) {
  std::ranges::sort(tensors, {}, &TensorSpec::name);
  std::vector<std::span<TensorSpec>> shards;
  int64_t total = 0;
  int64_t filled = 0;
  for (TensorSpec& tensor : tensors) {
    if (shards.empty() || filled + tensor.bytes() > shard_bytes) {
      shards.emplace_back(&tensor, 0);
      filled = 0;
    }
    shards.back() = {shards.back().data(), shards.back().size() + 1};
    filled += tensor.bytes();
    total += tensor.bytes();
  }
  if (shards.size() == 1) {
    add_shard(folder.path_of("model.safetensors"), tensors);
    return;
  }
  require(shards.size() <= kMaxShards, "shard size: expected at most {} shards, found {}",
          kMaxShards, shards.size());
  std::string map;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = text("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    add_shard(folder.path_of(file), shards[i]);
    for (const TensorSpec& tensor : shards[i]) {
      map += text(R"({}{}: "{}")", map.empty() ? "" : ",", Json::quote(tensor.name), file);
    }
  }
  const Json index = Json::parse(text(R"({{"metadata": {{"total_size": {}}}}})", total), "index");
  folder.write("model.safetensors.index.json",
               index.dump_with("weight_map", Json::parse("{" + map + "}", "index")));
}

ShardWriter::ShardWriter(const std::string& path, std::vector<TensorSpec> tensors,
                         std::string_view metadata) {
  add_shard(path, tensors, metadata);
}

void ShardWriter::add_shard(const std::string& path, std::span<TensorSpec> tensors,
                            std::string_view metadata) {
  // The widest types go first, which aligns every tensor although holes are not allowed.
  std::ranges::stable_sort(tensors, std::greater{},
                           [](const TensorSpec& tensor) { return bits_of_dtype(tensor.dtype); });
  std::string header = text(R"({{"__metadata__":{})", metadata);
  int64_t end = 0;
  for (const TensorSpec& tensor : tensors) {
    header +=
        text(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", Json::quote(tensor.name),
             tensor.dtype, to_string(tensor.shape), end, end + tensor.bytes());
    end += tensor.bytes();
  }
  header += '}';
  const int64_t length = round_up(std::ssize(header), 8);
  header.resize(length, ' ');
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
  const OutputFile& file = files_.emplace_back(path);
  file.write(0, header);

  int64_t offset = std::ssize(header);
  for (const TensorSpec& tensor : tensors) {
    const bool is_new = places_.emplace(tensor.name, Place{&file, offset, tensor.bytes()}).second;
    require(is_new, "{}: the source already has a tensor of this name", tensor.name);
    offset += tensor.bytes();
  }
}

void ShardWriter::write(const std::string& name, int64_t offset, const Tensor& data) const {
  const Place& place = places_.at(name);
  require(offset + data.bytes() <= place.bytes, "{}: cannot write past its {} bytes", name,
          place.bytes);
  place.file->write(place.offset + offset, {data.as<char>(), static_cast<size_t>(data.bytes())});
}

void ShardWriter::sync() const {
  for (const OutputFile& file : files_) file.sync();
}

}  // namespace nybble
