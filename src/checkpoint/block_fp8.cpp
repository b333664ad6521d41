// Checkpoints with `quant_method: "fp8"`: DeepSeek's and Qwen's tiles, or one scale per tensor.

#include "checkpoint/dialect.h"
#include "checkpoint/module_patterns.h"

namespace nybble {
namespace {

Scheme parse_scheme(const Json& section) {
  if (!section.get<std::string>("fmt", "e4m3").ends_with("e4m3") &&
      !section.get<std::string>("fmt").ends_with("e4m3fn")) {
    section["fmt"].refuse("e4m3");
  }
  const auto activations = section.get<std::string>("activation_scheme", "dynamic");
  if (activations != "dynamic" && activations != "static") {
    section["activation_scheme"].refuse("dynamic or static");
  }
  const bool has_tiles = section.has("weight_block_size");
  Scheme scheme{.format = has_tiles ? Format::fp8_block : Format::fp8,
                .static_input = activations == "static"};
  scheme.input = scheme.static_input ? Format::fp8 : scheme.format;
  if (has_tiles) parse_block_size(section["weight_block_size"], scheme);
  return scheme;
}

class BlockFp8 final : public Dialect {
 public:
  explicit BlockFp8(const Json& section)
      : scheme_(parse_scheme(section)),
        excluded_(
            section[section.has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert"]) {}

  // The list may give any run of a name's parts, as "gate" for every router.
  std::vector<Scheme> schemes(const std::string& module) const override {
    for (size_t start = 0;; ++start) {
      if (excluded_.matches_or_parent(std::string_view(module).substr(start))) return {};
      start = module.find('.', start);
      if (start == std::string::npos) return {scheme_};
    }
  }

  StoredMatrix locate(const TensorMap& tensors, const MatrixRef& matrix,
                      const Scheme& scheme) const override {
    StoredMatrix stored = locate_codes(tensors, matrix.name, matrix, scheme);
    // Despite its name, the inverse scale multiplies too.
    const std::string scale = matrix.name + "_scale";
    locate_scales(tensors, tensors.contains(scale) ? scale : scale + "_inv", stored);
    stored.input_scale = sibling_of(matrix.name, "input_scale");
    return stored;
  }

 private:
  Scheme scheme_;
  ModulePatterns excluded_;
};

}  // namespace

std::unique_ptr<Dialect> read_block_fp8(const Json& section) {
  return std::make_unique<BlockFp8>(section);
}

}  // namespace nybble
