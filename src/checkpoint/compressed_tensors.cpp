// The checkpoints of compressed-tensors and llm-compressor.

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "checkpoint/dialect.h"
#include "checkpoint/module_patterns.h"
#include "core/error.h"
#include "core/numeric.h"

namespace nybble {
namespace {

// A `weights` or `input_activations` entry.
struct Arguments {
  explicit Arguments(const Json& json)
      : is_float(json.get<std::string>("type", "int") == "float"),
        bits(json.get<int64_t>("num_bits", 8)),
        group(json.get<int64_t>("group_size", 0)),
        strategy(json.get<std::string>("strategy",
                                       group == 0 ? "tensor" : (group < 0 ? "channel" : "group"))),
        symmetric(json.get<bool>("symmetric", true)),
        // "local" has dynamic block scales under a static global one.
        dynamic(!json["dynamic"].is_string() && json.get<bool>("dynamic", false)),
        has_exponent_scales(json.get<std::string>("scale_dtype", "torch.uint8") == "torch.uint8") {}

  // Unset if it is none of our formats.
  std::optional<Format> format() const {
    if (!is_float) {
      if (bits == 4 || bits == 8) return bits == 4 ? Format::int4 : Format::int8;
      return {};
    }
    if (!symmetric || (bits != 4 && bits != 8)) return {};
    if (strategy == "group" && group == 32 && has_exponent_scales) {
      return bits == 4 ? Format::mxfp4 : Format::mxfp8;
    }
    if (bits == 4) return strategy == "tensor_group" ? std::optional(Format::nvfp4) : std::nullopt;
    if (strategy == "tensor") return Format::fp8;
    if (strategy == "channel" || strategy == "token") return Format::fp8_channel;
    if (strategy == "block" || strategy == "group") return Format::fp8_block;
    return {};
  }

  bool is_float;
  int64_t bits;
  int64_t group;
  std::string strategy;
  bool symmetric;
  bool dynamic;
  bool has_exponent_scales;
};

Scheme parse_weights(const Json& json) {
  const Arguments weights(json);
  const std::optional<Format> format = weights.format();
  require(format.has_value(), "{}: {}{}-bit {} weights with strategy {} are none of our formats",
          json.where(), weights.symmetric ? "" : "asymmetric ", weights.bits,
          weights.is_float ? "float" : "integer", weights.strategy);
  const Json order = json["actorder"];
  if (order.is_string() && (upper_case(order) == "GROUP" || upper_case(order) == "DYNAMIC")) {
    order.refuse("groups of neighbouring columns (actorder weight, static or null)");
  }

  Scheme scheme{.format = *format, .tile_columns = kWholeAxis, .zero_points = !weights.symmetric};
  if (weights.strategy == "block") {
    parse_block_size(json["block_structure"], scheme);
  } else if (weights.strategy == "group" || *format == Format::nvfp4) {
    scheme.tile_columns = parse_group_size(json["group_size"], *format == Format::nvfp4 ? 16 : 32);
  } else if (weights.strategy == "tensor") {
    scheme.tile_rows = kWholeAxis;
  } else if (weights.strategy != "channel") {
    json["strategy"].refuse("tensor, channel, group or block");
  }
  if (scheme.zero_points && scheme.tile_rows != 1) {
    json["strategy"].refuse("channel or group, for weights with zero points");
  }
  return scheme;
}

// What the quantize op cannot express still leaves the weights usable, so it is not refused.
void parse_input(const Json& json, Scheme& scheme) {
  if (json.is_empty()) return;
  const Arguments input(json);
  const std::optional<Format> format = input.format();
  const int64_t group = std::max<int64_t>(input.group, 0);
  if (format && input.symmetric && group == encoding_of(*format).group) {
    scheme.input = format;
    scheme.static_input =
        !input.dynamic && (input.strategy == "tensor" || *format == Format::nvfp4);
    return;
  }
  scheme.input = input.is_float ? Format::fp8_channel : Format::int8;
  scheme.input_substitution = text("{}: this scheme is not supported; using symmetric {} per token",
                                   json.where(), input.is_float ? "fp8" : "int8");
}

// A target without dots or patterns that starts with a capital names a class of modules.
bool is_class(const std::string& target) {
  return std::isupper(static_cast<unsigned char>(target[0])) != 0 &&
         target.find('.') == std::string::npos;
}

class CompressedTensors final : public Dialect {
 public:
  explicit CompressedTensors(const Json& section) : ignored_(section["ignore"]) {
    kv_cache_format = parse_kv_cache_format(section["kv_cache_scheme"]);
    const Json transforms = section["transform_config"];
    if (!transforms.is_empty()) transforms.refuse("no rotations, which are not implemented");
    const Json sparsity = section["sparsity_config"]["format"];
    if (!sparsity.is_null() && upper_case(sparsity) != "DENSE") sparsity.refuse("dense");

    for (const auto& [name, group] : section["config_groups"].members()) {
      if (group.is_array()) group.refuse("a group with `targets` and `weights`");
      if (group.has("output_activations")) group["output_activations"].refuse("null");
      if (group.has("weights")) add_group(group);
    }
    quantizes_weights = !groups_.empty();
  }

  // As compressed-tensors ranks them: names, then patterns in sorted order, then classes.
  std::vector<Scheme> schemes(const std::string& module) const override {
    if (ignored_.matches(module)) return {};
    std::vector<Scheme> found;
    for (const Group& group : groups_) {
      if (!group.targets.names(module)) continue;
      found.push_back(group.scheme);
      found.back().names_module = true;
    }
    for (const auto& [pattern, group] : patterns_) {
      if (group.targets.matches(module)) found.push_back(group.scheme);
    }
    for (const Group& group : groups_) {
      if (is_embedding(module) ? group.targets.names("Embedding") : group.targets_linears) {
        found.push_back(group.scheme);
      }
    }
    return found;
  }

  StoredMatrix locate(const TensorMap& tensors, const MatrixRef& matrix,
                      const Scheme& scheme) const override {
    const auto part = [&](std::string_view name) { return sibling_of(matrix.name, name); };
    require(!tensors.contains(part("weight_g_idx")),
            "{}: groups of reordered columns are none of our formats", part("weight_g_idx"));
    const Element element = scheme.encoding().element;
    const std::string packed = matrix.name + "_packed";
    const bool is_packed_integer =
        element == Element::int4 || (element == Element::int8 && tensors.contains(packed));
    StoredMatrix stored =
        is_packed_integer ? locate_packed_integers(tensors, matrix, scheme)
                          : locate_codes(tensors, element == Element::e2m1 ? packed : matrix.name,
                                         matrix, scheme);
    locate_scales(tensors, part("weight_scale"), stored);

    const std::string zero_points = part("weight_zero_point");
    if (scheme.zero_points) {
      const int64_t words = ceil_div(matrix.rows * bits_per_code(element), 32);
      stored.zero_points = &expect_tensor(tensors, zero_points, {"I32"},
                                          {matrix.matrices, words, stored.scale_columns()});
    } else if (const StoredTensor* found = find_tensor(tensors, zero_points)) {
      require(found->dtype != "I32", "{}: expected no zero points for symmetric weights",
              zero_points);
    }
    if (scheme.format == Format::nvfp4) {
      read_tensor_scales(tensors, part("weight_global_scale"), true, stored);
    }
    stored.input_scale_divides = scheme.input == Format::nvfp4;
    stored.input_scale = part(stored.input_scale_divides ? "input_global_scale" : "input_scale");
    return stored;
  }

 private:
  struct Group {
    Scheme scheme;
    ModulePatterns targets;
    bool targets_linears = false;
  };

  void add_group(const Json& json) {
    Group group{.scheme = parse_weights(json["weights"]),
                .targets = ModulePatterns(json["targets"])};
    parse_input(json["input_activations"], group.scheme);
    for (const Json& item : json["targets"].items()) {
      const auto target = item.as<std::string>();
      if (target.starts_with("re:"))
        patterns_.emplace(target, Group{group.scheme, ModulePatterns(item)});
      group.targets_linears |= is_class(target) && target != "Embedding";
    }
    groups_.push_back(std::move(group));
  }

  static StoredMatrix locate_packed_integers(const TensorMap& tensors, const MatrixRef& matrix,
                                             const Scheme& scheme) {
    const int64_t words = ceil_div(matrix.columns * bits_per_code(scheme.encoding().element), 32);
    return {.matrix = matrix,
            .scheme = scheme,
            .packing = Packing::offset_rows,
            .codes = &expect_tensor(tensors, matrix.name + "_packed", {"I32"},
                                    {matrix.matrices, matrix.rows, words})};
  }

  ModulePatterns ignored_;
  std::vector<Group> groups_;
  std::multimap<std::string, Group> patterns_;  // Each regular expression of each group.
};

}  // namespace

std::unique_ptr<Dialect> read_compressed_tensors(const Json& section) {
  return std::make_unique<CompressedTensors>(section);
}

}  // namespace nybble
