// NVIDIA Model Optimizer's checkpoints, from hf_quant_config.json or config.json.

#include <map>

#include "checkpoint/dialect.h"
#include "checkpoint/modelopt.h"
#include "checkpoint/module_patterns.h"
#include "core/error.h"
#include "formats/descriptor.h"

namespace nybble {
namespace {

Scheme scheme_of(const Algorithm& algorithm, const Json& entry) {
  Scheme scheme{.format = algorithm.weights,
                .input = algorithm.input,
                .static_input = algorithm.static_input};
  if (scheme.format == Format::fp8_block) scheme.tile_rows = kTileRows;
  if (algorithm.group != 0) scheme.tile_columns = algorithm.group;
  const bool is_nvfp4 = scheme.format == Format::nvfp4;
  if ((is_nvfp4 || scheme.format == Format::int4) && entry.has("group_size")) {
    scheme.tile_columns = parse_group_size(entry["group_size"], is_nvfp4 ? 16 : 32);
  }
  if (entry.get<bool>("has_zero_point", false)) entry["has_zero_point"].refuse("false");
  return scheme;
}

Scheme parse_scheme(const Json& entry) {
  const std::string name = upper_case(entry["quant_algo"]);
  std::string known;
  for (const Algorithm& algorithm : kAlgorithms) {
    if (algorithm.name == name) return scheme_of(algorithm, entry);
    known += text("{}, ", algorithm.name);
  }
  entry["quant_algo"].refuse(name == "NVFP4_SVD" ? "an algorithm without a low-rank term"
                                                 : "one of " + known + "MIXED_PRECISION");
}

class ModelOpt final : public Dialect {
 public:
  explicit ModelOpt(const Json& section)
      : excluded_(section[section.has("ignore") ? "ignore" : "exclude_modules"]) {
    kv_cache_format = parse_kv_cache_format(
        section[section.has("kv_cache_scheme") ? "kv_cache_scheme" : "kv_cache_quant_algo"]);
    if (section.has("weight_block_size")) base_ = read_block_fp8(section);
    if (!section.has("quant_algo") && kv_cache_format) {
      quantizes_weights = false;
    } else if (upper_case(section["quant_algo"]) != "MIXED_PRECISION") {
      everywhere_ = parse_scheme(section);
    } else {
      const Json layers = section["quantized_layers"];
      if (layers.is_empty()) layers.refuse("the modules of MIXED_PRECISION");
      for (const auto& [module, entry] : layers.members()) layers_[module] = parse_scheme(entry);
    }
  }

  std::vector<Scheme> schemes(const std::string& module) const override {
    for (std::string_view name = module; !name.empty(); name = parent_of(name)) {
      const auto entry = layers_.find(name);
      if (entry == layers_.end()) continue;
      Scheme scheme = entry->second;
      scheme.names_module = name == module;
      return {scheme};
    }
    // Stacked experts are parameters of one module, which is what the list names.
    const std::string_view parent = parent_of(module);
    const bool is_excluded =
        excluded_.matches(module) || (parent.ends_with("experts") && excluded_.names(parent));
    std::vector<Scheme> found = base_ ? base_->schemes(module) : std::vector<Scheme>();
    if (everywhere_ && !is_excluded) found.insert(found.begin(), *everywhere_);
    return found;
  }

  StoredMatrix locate(const TensorMap& tensors, const MatrixRef& matrix,
                      const Scheme& scheme) const override {
    const std::string scales = sibling_of(matrix.name, "weight_scale");
    if (base_ && scheme.format == Format::fp8_block) return base_->locate(tensors, matrix, scheme);
    StoredMatrix stored = scheme.format == Format::int4
                              ? locate_row_pairs(tensors, matrix, scheme)
                              : locate_codes(tensors, matrix.name, matrix, scheme);
    locate_scales(tensors, scales, stored);
    if (scheme.format == Format::nvfp4) read_tensor_scales(tensors, scales + "_2", false, stored);
    stored.input_scale = sibling_of(matrix.name, "input_scale");
    return stored;
  }

 private:
  static StoredMatrix locate_row_pairs(const TensorMap& tensors, const MatrixRef& matrix,
                                       const Scheme& scheme) {
    require(!matrix.transposed && matrix.rows % 2 == 0 && matrix.columns % 2 == 0,
            "{}: expected a plain matrix with even sizes for int4", matrix.name);
    const Shape shape{matrix.matrices, matrix.rows / 2, matrix.columns};
    return {.matrix = matrix,
            .scheme = scheme,
            .packing = Packing::row_pairs,
            .codes = &expect_tensor(tensors, matrix.name, {"U8", "I8"}, shape)};
  }

  ModulePatterns excluded_;
  std::optional<Scheme> everywhere_;
  std::map<std::string, Scheme, std::less<>> layers_;
  std::unique_ptr<Dialect> base_;  // For what ModelOpt left as it found it.
};

}  // namespace

std::unique_ptr<Dialect> read_modelopt(const Json& section) {
  return std::make_unique<ModelOpt>(section);
}

}  // namespace nybble
