// Finds the weight files of a model's folder.

#include <algorithm>
#include <filesystem>
#include <utility>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "core/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleName = "model.safetensors";
constexpr const char* kIndexName = "model.safetensors.index.json";

// Links are followed all the same, because the Hub's cache is made of them.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && path.is_relative() &&
         std::ranges::none_of(name, [](unsigned char letter) { return letter < ' '; }) &&
         std::ranges::none_of(path, [](const fs::path& part) { return part == ".."; });
}

TensorMap read_indexed(const fs::path& folder) {
  const Json weight_map = Json::read(folder / kIndexName)["weight_map"];
  if (weight_map.is_empty()) weight_map.refuse("a map from tensors to files");
  std::map<std::string, TensorMap> shards;
  TensorMap tensors;
  for (const auto& [name, entry] : weight_map.members()) {
    const auto shard_name = entry.as<std::string>();
    if (!shards.contains(shard_name)) {
      if (!stays_inside(shard_name)) entry.refuse("a file inside the model's folder");
      std::error_code error;
      require(fs::exists(folder / shard_name, error), "{}: this shard is missing, but {} lists it",
              (folder / shard_name).string(), kIndexName);
      shards[shard_name] = read_safetensors(folder / shard_name);
    }
    auto node = shards[shard_name].extract(name);
    require(!node.empty(), "{}: this tensor is not in {}", entry.where(), shard_name);
    tensors.insert(std::move(node));
  }
  // A scale that the index forgot still belongs to its weight.
  for (auto& [name, unlisted] : shards) tensors.merge(unlisted);
  return tensors;
}

std::vector<fs::path> files_with_extension(const fs::path& folder, const char* extension) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry->path().extension() == extension) files.push_back(entry->path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

TensorMap read_shards(const std::string& folder) {
  const fs::path root(folder);
  std::error_code error;
  if (fs::exists(root / kSingleName, error)) return read_safetensors(root / kSingleName);
  if (fs::exists(root / kIndexName, error)) return read_indexed(root);

  const std::vector<fs::path> files = files_with_extension(root, ".safetensors");
  if (files.size() == 1 && files[0].stem().string().find("-of-") == std::string::npos) {
    return read_safetensors(files[0]);
  }
  require(files.empty(), "{}: found shards, but {} is missing", folder, kIndexName);
  for (const char* extension : {".gguf", ".bin", ".pt", ".pth"}) {
    const std::vector<fs::path> others = files_with_extension(root, extension);
    if (others.empty()) continue;
    fail("{}: expected safetensors weights, found only {}; {}", folder,
         others[0].filename().string(),
         others[0].extension() == ".gguf" ? "GGUF is not supported"
                                          : "pickles can run code and are never loaded");
  }
  fail("{}: no weights: expected {} or {}", folder, kSingleName, kIndexName);
}

}  // namespace nybble
