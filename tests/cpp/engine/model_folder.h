#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

namespace nybble::test {

using Fields = std::map<std::string, std::string>;  // The values are JSON.

// A temporary folder with the config of a small Qwen3-MoE, for random weights. Every other family
// reads a subset of its fields.
class ModelFolder {
 public:
  static constexpr int kVocabulary = 200;

  explicit ModelFolder(Fields changes = {}, const Fields& generation_config = {})
      : path_(std::filesystem::temp_directory_path() / "nybble-XXXXXX") {
    mkdtemp(path_.data());
    changes.merge(Fields{{"architectures", R"(["Qwen3MoeForCausalLM"])"},
                         {"vocab_size", std::to_string(kVocabulary)},
                         {"hidden_size", "128"},
                         {"intermediate_size", "256"},
                         {"moe_intermediate_size", "64"},
                         {"num_hidden_layers", "2"},
                         {"num_attention_heads", "4"},
                         {"num_key_value_heads", "2"},
                         {"head_dim", "64"},
                         {"num_experts", "8"},
                         {"num_experts_per_tok", "2"},
                         {"max_position_embeddings", "4096"}});
    write("config.json", changes);
    if (!generation_config.empty()) write("generation_config.json", generation_config);
  }
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;
  ~ModelFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }

 private:
  void write(const std::string& name, const Fields& fields) const {
    std::ofstream file(path_ + "/" + name);
    char separator = '{';
    for (const auto& [key, value] : fields) {
      file << separator << '"' << key << "\": " << value;
      separator = ',';
    }
    file << '}';
  }

  std::string path_;
};

}  // namespace nybble::test
