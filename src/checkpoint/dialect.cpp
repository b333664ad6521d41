#include "checkpoint/dialect.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "formats/descriptor.h"
#include "formats/shapes.h"

namespace nybble {
namespace {

constexpr int64_t kMaxGroupSize = 1 << 20;
constexpr std::string_view kWeightSuffix = ".weight";

// ModelOpt's `quant_method` may be missing, or name the format that the model had before.
bool is_modelopt(const Json& section) {
  return section.has("quant_algo") ||
         section.get<std::string>("quant_method", "").starts_with("modelopt");
}

std::unique_ptr<Dialect> read_section(const Json& section) {
  if (is_modelopt(section)) return read_modelopt(section);
  const auto method = section.get<std::string>("quant_method", "");
  if (method == "compressed-tensors") return read_compressed_tensors(section);
  if (method == "mxfp4") return read_gpt_oss(section);
  if (method == "fp8") return read_block_fp8(section);
  section["quant_method"].refuse("modelopt, compressed-tensors, mxfp4 or fp8");
}

Shape oriented(const StoredMatrix& stored, int64_t rows, int64_t columns) {
  return stored_shape({.matrices = stored.matrix.matrices,
                       .rows = rows,
                       .columns = columns,
                       .transposed = stored.packing == Packing::transposed});
}

}  // namespace

std::unique_ptr<Dialect> read_dialect(const Json& config, const Json& hf_quant_config) {
  Json section = config["quantization_config"];
  if (section.is_empty()) section = config["text_config"]["quantization_config"];
  bool is_modelopt_file = false;
  if (!hf_quant_config.is_null()) {
    const Json own =
        hf_quant_config.has("quantization") ? hf_quant_config["quantization"] : hf_quant_config;
    if (own.has("quant_algo") && section.has("quant_algo") &&
        upper_case(own["quant_algo"]) != upper_case(section["quant_algo"])) {
      own["quant_algo"].refuse(text("{} as in config.json", upper_case(section["quant_algo"])));
    }
    // Only config.json tells of the block FP8 that a model had before ModelOpt changed a part.
    is_modelopt_file = !(section.has("quant_algo") && section.has("weight_block_size"));
    if (is_modelopt_file) section = own;
  }
  if (section.is_empty()) return nullptr;
  std::unique_ptr<Dialect> dialect =
      is_modelopt_file ? read_modelopt(section) : read_section(section);
  dialect->origin = (is_modelopt_file ? hf_quant_config : config).where();
  return dialect;
}

std::string module_of(const std::string& name) {
  return name.ends_with(kWeightSuffix) ? name.substr(0, name.size() - kWeightSuffix.size()) : name;
}

std::string sibling_of(const std::string& name, std::string_view part) {
  return text("{}{}{}", module_of(name), name.ends_with(kWeightSuffix) ? '.' : '_', part);
}

bool is_embedding(std::string_view module) {
  return module.substr(module.rfind('.') + 1).find("embed") != std::string_view::npos;
}

const char* dtype_of_codes(Element element) {
  if (element == Element::e4m3) return "F8_E4M3";
  return element == Element::int8 ? "I8" : "U8";
}

float largest_scaled_code(Format format) {
  return describe(format).largest_code * (format == Format::nvfp4 ? kE4M3Max : 1);
}

std::string upper_case(const Json& word) {
  auto letters = word.as<std::string>();
  for (char& letter : letters) {
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  return letters;
}

int64_t parse_group_size(const Json& size, int64_t unit) {
  const auto group = size.as<int64_t>();
  if (group <= 0 || group > kMaxGroupSize || group % unit != 0) {
    size.refuse(text("a group size that is a multiple of {}", unit));
  }
  return group;
}

void parse_block_size(const Json& sizes, Scheme& scheme) {
  const std::vector<Json> items = sizes.items();
  if (items.size() != 2) sizes.refuse("a block's rows and columns");
  scheme.tile_rows = parse_group_size(items[0], 1);
  scheme.tile_columns = parse_group_size(items[1], 32);
}

std::optional<Format> parse_kv_cache_format(const Json& declared) {
  if (declared.is_empty()) return {};
  const std::string name = declared.is_string() ? upper_case(declared)
                                                : text("{}{}", upper_case(declared["type"]),
                                                       declared.get<int64_t>("num_bits"));
  if (name == "NONE") return {};
  if (name == "FP8" || name == "FLOAT8") return Format::fp8;
  if (name == "NVFP4" || name == "FLOAT4") return Format::nvfp4;
  if (name == "INT8") return Format::int8;
  declared.refuse("a KV cache in FP8, NVFP4 or INT8");
}

const StoredTensor& expect_tensor(const TensorMap& tensors, const std::string& name,
                                  std::initializer_list<std::string_view> dtypes,
                                  const Shape& shape) {
  const StoredTensor* tensor = find_tensor(tensors, name);
  if (tensor == nullptr || std::ranges::count(dtypes, tensor->dtype) == 0 ||
      !same_extents(tensor->shape, shape)) {
    fail("{}: expected {} {}, found {}", name, *dtypes.begin(), to_string(shape),
         tensor == nullptr ? "no such tensor" : tensor->describe());
  }
  return *tensor;
}

StoredMatrix locate_codes(const TensorMap& tensors, const std::string& name,
                          const MatrixRef& matrix, const Scheme& scheme) {
  StoredMatrix stored{.matrix = matrix,
                      .scheme = scheme,
                      .packing = matrix.transposed ? Packing::transposed : Packing::rows};
  const Rows row{.encoding = scheme.encoding(), .columns = matrix.columns};
  const char* dtype = dtype_of_codes(row.encoding.element);
  stored.codes =
      &expect_tensor(tensors, name, {dtype}, oriented(stored, matrix.rows, row.row_bytes()));
  return stored;
}

void locate_scales(const TensorMap& tensors, const std::string& name, StoredMatrix& stored) {
  if (stored.scheme.format == Format::fp8) return read_tensor_scales(tensors, name, false, stored);
  const Shape shape = oriented(stored, stored.scale_rows(), stored.scale_columns());
  switch (stored.scheme.encoding().scale) {
    case ScaleType::e4m3:
      stored.scales = &expect_tensor(tensors, name, {"F8_E4M3"}, shape);
      break;
    case ScaleType::e8m0:
      stored.scales = &expect_tensor(tensors, name, {"U8", "F8_E8M0"}, shape);
      break;
    default:
      stored.scales = &expect_tensor(tensors, name, {"F32", "BF16", "F16", "F8_E8M0"}, shape);
  }
}

void read_tensor_scales(const TensorMap& tensors, const std::string& name, bool divides,
                        StoredMatrix& stored) {
  const StoredTensor* found = find_tensor(tensors, name);
  const int64_t matrices = stored.matrix.matrices;
  const bool per_matrix = matrices > 1 && found != nullptr && element_count(found->shape) > 1;
  stored.tensor_scales =
      expect_tensor(tensors, name, {"F32", "BF16", "F16"}, per_matrix ? Shape{matrices} : Shape{})
          .floats();
  for (float& scale : stored.tensor_scales) {
    const float factor = divides ? 1 / scale : scale;
    require(std::isfinite(scale) && std::isfinite(factor) && factor >= 0,
            "{}: expected a finite, positive scale, found {}", name, scale);
    scale = factor;
  }
}

}  // namespace nybble
