#pragma once

// Model folders for tests, written by hand.

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "core/error.h"
#include "support/matrices.h"

namespace nybble::matrices {

struct Entry {
  std::string dtype;
  Shape shape;
  std::string bytes;
};
using Entries = std::map<std::string, Entry>;

// The values repeat until the shape is full.
template <class T>
Entry entry(const std::string& dtype, const Shape& shape, const std::vector<T>& values) {
  Entry result{dtype, shape};
  for (int64_t i = 0; i < element_count(shape); ++i) {
    const T value = values[i % values.size()];
    result.bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  return result;
}

inline Entry floats(const Shape& shape, const std::vector<float>& values = {1}) {
  return entry("F32", shape, values);
}
inline Entry bytes(const Shape& shape, const std::vector<uint8_t>& values) {
  return entry("U8", shape, values);
}
inline Entry e4m3(const Shape& shape, const std::vector<uint8_t>& codes = {0x38}) {
  return entry("F8_E4M3", shape, codes);
}

inline std::string with_length(const std::string& header) {
  return entry<uint64_t>("", {}, {header.size()}).bytes + header;
}

// The header is not padded, so most tensors end up misaligned.
inline std::string safetensors(const Entries& entries) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, x] : entries) {
    header += text(R"(,"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", name, x.dtype,
                   to_string(x.shape), data.size(), data.size() + x.bytes.size());
    data += x.bytes;
  }
  return with_length(header + "}") + data;
}

// A compressed-tensors config with one group for all Linears.
inline std::string compressed(const std::string& weights, const std::string& more = "") {
  return R"({"quant_method":"compressed-tensors",)" + more +
         R"("config_groups":{"g":{"targets":["Linear"],"weights":{)" + weights + "}}}}";
}

class Folder {
 public:
  explicit Folder(const std::string& quantization_config = "null", const Entries& entries = {})
      : path_(std::filesystem::temp_directory_path() / "nybble-test-XXXXXX") {
    require(mkdtemp(path_.data()) != nullptr, "cannot make {}", path_);
    write("config.json", R"({"quantization_config":)" + quantization_config + "}");
    if (!entries.empty()) write("model.safetensors", safetensors(entries));
  }
  ~Folder() { std::filesystem::remove_all(path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  const std::string& path() const { return path_; }
  void write(const std::string& name, const std::string& contents) const {
    std::ofstream(path_ + "/" + name, std::ios::binary) << contents;
  }
  Checkpoint open() const { return Checkpoint::open(path_); }
  std::vector<float> read(const MatrixRef& matrix) const {
    return values_of(open().weights()->read(matrix, 0, matrix.matrices * matrix.rows));
  }

 private:
  std::string path_;
};

// For tests of published files, which are not in the repository.
class WithData : public ::testing::Test {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("NYBBLE_TEST_DATA");
    if (folder == nullptr || *folder == 0) GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
    data_ = folder;
  }
  std::string data_;
};

}  // namespace nybble::matrices
