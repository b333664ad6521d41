#include "api/program_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <string_view>
#include <system_error>
#include <utility>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shard_writer.h"
#include "core/error.h"
#include "core/parallel.h"
#include "graph/json.h"

namespace nybble {
namespace {

constexpr const char* kFormat = "nybble.program";
constexpr int kVersion = 1;
constexpr const char* kChecksum = "checksum";

// The ops that a file may hold, each with its attributes. What is in this table keeps its name, its
// operands' positions and its meaning for ever.
constexpr auto kStoredOps = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"activate", "activation"},
    {"cast", "dtype"},
    {"concat", "inner_axes"},
    {"constant", "shape"},
    {"dense_attention", "heads kv_heads head_size scale causal"},
    {"elementwise", "function a b c"},
    {"embedding", "dtype"},
    {"linear", "activation"},
    {"matmul", ""},
    {"moe",
     "activation routing top_k groups top_groups keys_per_group scale weigh_inputs inner_format "
     "inner_amax"},
    {"quantize", "format amax"},
    {"reduce", "reduction"},
    {"reshape", "axes"},
    {"rms_norm", "epsilon centred"},
    {"strided", "shape strides offset"},
    {"take_rows", ""},
});

bool is_stored(const Node& node, const std::string& attribute) {
  const auto* const op =
      std::ranges::find(kStoredOps, node.op, &decltype(kStoredOps)::value_type::first);
  require(op != kStoredOps.end(), "{}: a program file cannot hold the op '{}'", node.name, node.op);
  return attribute.empty() ||
         text(" {} ", op->second).find(" " + attribute + " ") != std::string::npos;
}

// Fletcher's two sums, modulo 2^64, of 32-bit words. A last part of a word is filled with zeros.
using Checksum = std::array<uint64_t, 2>;

Checksum checksum_of(const MappedFile& file, int64_t bytes) {
  constexpr int64_t kPieceBytes = int64_t{1} << 24;
  Checksum sums{};
  for (int64_t first = 0; first < bytes; first += kPieceBytes) {
    const Tensor piece = file.view(first, std::min(kPieceBytes, bytes - first));
    const auto add = [&](const char* from, size_t count) {
      uint32_t word = 0;
      std::memcpy(&word, from, count);
      sums[1] += sums[0] += word;
    };
    const char* next = piece.as<char>();
    for (int64_t words = piece.shape[0] / 4; words > 0; --words, next += 4) add(next, 4);
    if (piece.shape[0] % 4 != 0) add(next, piece.shape[0] % 4);
  }
  return sums;
}

// One of the arrays that hold a weight's rows.
struct Part {
  Tensor Rows::* array;
  DType dtype;
  TensorSpec spec;

  int64_t row_elements() const { return spec.shape[1]; }
};

std::vector<Part> parts_of(const std::string& name, const Rows& all) {
  const auto part = [&](Tensor Rows::* array, const char* role, DType dtype, int64_t width) {
    const char* type = dtype == DType::f32 ? "F32" : dtype == DType::i8 ? "I8" : "U8";
    return Part{array, dtype, {name + "." + role, type, {all.rows, width}}};
  };
  std::vector<Part> parts{part(&Rows::codes, "codes", DType::u8, all.row_bytes()),
                          part(&Rows::row_scales, "row_scales", DType::f32, 1)};
  if (all.encoding.scale != ScaleType::none) {
    const DType dtype = all.encoding.scale == ScaleType::f32 ? DType::f32 : DType::u8;
    parts.push_back(part(&Rows::scales, "scales", dtype, all.groups()));
  }
  if (all.encoding.zero_points) {
    parts.push_back(part(&Rows::zero_points, "zero_points", DType::i8, all.groups()));
  }
  return parts;
}

// A weight's sizes and encoding, without its data.
Rows outline_of(const Weight& weight) {
  return {.encoding = weight.encoding,
          .rows = weight.matrices * weight.rows,
          .columns = weight.columns};
}

// In a file, weight i is all of the matrix "weights.i".
std::vector<WeightSlice> stored_slices(const Weight& weight, size_t index) {
  return {{.matrix = {text("weights.{}", index), weight.matrices, weight.rows, weight.columns},
           .rows = weight.matrices * weight.rows}};
}

class FileSource final : public WeightSource {
 public:
  FileSource(TensorMap tensors, const std::vector<Weight>& weights) : tensors_(std::move(tensors)) {
    for (const Weight& weight : weights) {
      require(weight.slices == stored_slices(weight, weights_.size()) &&
                  weight.encoding == encoding_of(weight.format),
              "{}: not stored as this version stores weights", weight.name);
      const std::string& name = weight.slices[0].matrix.name;
      weights_.emplace(name, weight);
      for (const Part& part : parts_of(name, outline_of(weight))) {
        const StoredTensor* found = find_tensor(tensors_, part.spec.name);
        require(
            found != nullptr && found->dtype == part.spec.dtype && found->shape == part.spec.shape,
            "{}: expected {} {}, found {}", part.spec.name, part.spec.dtype,
            to_string(part.spec.shape), found != nullptr ? found->describe() : "no such tensor");
      }
    }
  }

  Format format(const MatrixRef& matrix) const override { return weights_.at(matrix.name).format; }
  Encoding encoding(const MatrixRef& matrix) const override { return encoding_of(format(matrix)); }

  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override {
    Rows rows = outline_of(weights_.at(matrix.name));
    rows.rows = count;
    for (const Part& part : parts_of(matrix.name, rows)) {
      const int64_t width = part.row_elements();
      Tensor& array = rows.*part.array =
                          tensors_.at(part.spec.name).elements(first_row * width, count * width);
      array.dtype = part.dtype;
      array.shape = part.spec.shape;
    }
    rows.row_scales.shape = {count};
    check_scales(rows, matrix.name);
    return rows;
  }

 private:
  TensorMap tensors_;
  std::map<std::string, Weight> weights_;
};

// Drops the attributes that only passes set.
Graph stored_graph(Graph graph) {
  for (Node& node : graph.nodes) {
    std::erase_if(node.attributes, [&](const auto& entry) {
      if (is_stored(node, entry.first)) return false;
      require(entry.second == Attribute(int64_t{0}) || entry.second == Attribute(0.0),
              "{}: a program file cannot hold '{}'", node.name, entry.first);
      return true;
    });
  }
  for (size_t i = 0; i < graph.weights.size(); ++i)
    graph.weights[i].slices = stored_slices(graph.weights[i], i);
  return graph;
}

void write_file(const std::string& path, const StoredProgram& program, int threads) {
  const Graph graph = stored_graph(program.graph);
  std::vector<TensorSpec> tensors;
  struct Piece {
    size_t weight;
    int64_t first_row;
    int64_t rows;
  };
  std::vector<Piece> pieces;
  for (size_t i = 0; i < graph.weights.size(); ++i) {
    const Rows all = outline_of(graph.weights[i]);
    for (const Part& part : parts_of(graph.weights[i].slices[0].matrix.name, all)) {
      tensors.push_back(part.spec);
    }
    const int64_t step = std::max<int64_t>((1 << 20) / all.columns, 1);
    for (int64_t row = 0; row < all.rows; row += step)
      pieces.push_back({i, row, std::min(step, all.rows - row)});
  }
  tensors.push_back({kChecksum, "U8", {sizeof(Checksum)}});  // Stays last.
  const ShardWriter writer(
      path, std::move(tensors),
      text(R"({{"format":"{}","version":"{}","activations":"{}","notes":{},"graph":{}}})", kFormat,
           kVersion, to_string(program.activations), Json::quote(program.notes),
           Json::quote(to_json(graph))));

  const WeightReader reader(program.weights);
  parallel_for(std::ssize(pieces), threads, [&](int64_t index) {
    const auto [weight, first_row, count] = pieces[index];
    const Rows rows = reader.read(program.graph.weights[weight], first_row, count);
    for (const Part& part : parts_of(graph.weights[weight].slices[0].matrix.name, rows)) {
      writer.write(part.spec.name, first_row * part.row_elements() * size_of(part.dtype),
                   rows.*part.array);
    }
  });
  Checksum checksum{};
  const Tensor checksum_bytes = Tensor::borrow(DType::u8, {sizeof checksum}, &checksum);
  writer.write(kChecksum, 0, checksum_bytes);  // Gives the file its whole length.
  const StoredTensor written = read_safetensors(path).at(kChecksum);
  checksum = checksum_of(*written.file, written.offset);
  writer.write(kChecksum, 0, checksum_bytes);
  writer.sync();
}

StoredProgram read_contents(TensorMap tensors, const Json& metadata) {
  require(metadata["format"].is_string() && metadata.get<std::string>("format") == kFormat,
          "not a program: expected a file written by Program::save or program.save");
  const auto version = metadata.get<std::string>("version");
  require(version == std::to_string(kVersion),
          "it is a program of version {}, and this nybble reads version {}; upgrade nybble",
          version, kVersion);
  const StoredTensor* stored = find_tensor(tensors, kChecksum);
  require(stored != nullptr && stored->bytes == sizeof(Checksum) &&
              stored->offset + stored->bytes == std::ssize(stored->file->contents()) &&
              std::memcmp(stored->file->contents().data() + stored->offset,
                          checksum_of(*stored->file, stored->offset).data(), sizeof(Checksum)) == 0,
          "the file is damaged: its checksum does not match");

  StoredProgram program{
      .graph = graph_from_json(metadata.get<std::string>("graph")),
      .activations = parse_activation_mode(metadata.get<std::string>("activations")),
      .notes = metadata.get<std::string>("notes")};
  for (const Node& node : program.graph.nodes) {
    is_stored(node, {});
    for (const auto& [name, value] : node.attributes) {
      require(is_stored(node, name), "{}: unknown attribute '{}'; upgrade nybble", node.name, name);
    }
  }
  program.weights = std::make_shared<FileSource>(std::move(tensors), program.graph.weights);
  return program;
}

}  // namespace

void write_program(const std::string& path, const StoredProgram& program, int threads) {
  require(!path.empty(), "path: expected a file, found an empty name");
  const std::string unfinished = text("{}.{:08x}.unfinished", path, std::random_device()());
  try {
    write_file(unfinished, program, threads);
    if (std::rename(unfinished.c_str(), path.c_str()) != 0) {
      fail("{}: cannot write: {}", path, std::generic_category().message(errno));
    }
  } catch (...) {
    std::remove(unfinished.c_str());
    throw;
  }
}

StoredProgram read_program(const std::string& path) {
  Json metadata;
  TensorMap tensors = read_safetensors(path, &metadata);
  try {
    return read_contents(std::move(tensors), metadata);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace nybble
