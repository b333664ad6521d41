// Writes what NVIDIA Model Optimizer exports.

#include "checkpoint/dialect.h"
#include "checkpoint/dialect_writer.h"
#include "checkpoint/modelopt.h"
#include "core/error.h"
#include "core/log.h"

namespace nybble {
namespace {

// Readers look for this name, and compare the version with ModelOpt's own.
constexpr const char* kProducer = R"({"name": "modelopt", "version": "0.47.0", "tool": "nybble"})";

// Failing the wanted inputs, any that need no stored scale will do.
const Algorithm& nearest_algorithm(const Scheme& wanted) {
  const Algorithm* nearest = nullptr;
  for (const Algorithm& algorithm : kAlgorithms) {
    if (algorithm.weights != wanted.format) continue;
    if (algorithm.input == wanted.input && algorithm.static_input == wanted.static_input) {
      return algorithm;
    }
    if (nearest == nullptr && !algorithm.static_input) nearest = &algorithm;
  }
  require(
      nearest != nullptr,
      "dialect: modelopt has no weight-only {}; use compressed-tensors, or calibrate the inputs",
      to_string(wanted.format));
  if (nearest->input) {
    warn(
        text("modelopt has no weight-only {}, so this declares inputs that are quantized as they "
             "come; compressed-tensors would not",
             to_string(wanted.format)));
  }
  return *nearest;
}

class ModelOptWriter final : public DialectWriter {
 public:
  explicit ModelOptWriter(const Scheme& wanted) : algorithm_(nearest_algorithm(wanted)) {
    scheme = wanted;
    scheme.input = algorithm_.input;
    scheme.static_input = algorithm_.static_input;
    keeps_transposed_stacks = scheme.format == Format::nvfp4 || scheme.format == Format::fp8;
  }

  MatrixLayout lay_out(const MatrixRef& matrix) const override {
    MatrixLayout layout = plain_layout(matrix, scheme, DType::f32);
    if (scheme.format == Format::nvfp4) {
      layout.tensor_scale = {sibling_of(matrix.name, "weight_scale_2"), "F32"};
    } else if (scheme.format == Format::fp8_block) {
      Shape& shape = layout.scales->shape;
      shape = {shape[0], 1, shape[1], 1};
    } else if (scheme.format == Format::int4) {
      require(matrix.rows % 2 == 0, "{}: modelopt's int4 needs an even number of rows, found {}",
              matrix.name, matrix.rows);
      layout.packing = Packing::row_pairs;
      layout.codes.shape = {matrix.rows / 2, matrix.columns};
    } else if (layout.scales && scheme.tile_columns == kWholeAxis) {
      layout.scales->shape = {matrix.rows};
    }
    return layout;
  }

  TensorSpec kv_scale(const std::string& attention_module, char which) const override {
    return {text("{}.{}_proj.{}_scale", attention_module, which, which), "F32"};
  }

  void write_configs(const OutputFolder& folder, const Json& config,
                     const std::vector<std::string>& unquantized_modules,
                     bool fp8_kv_cache) const override {
    const std::string excluded = Json::quote(unquantized_modules);
    const std::string group =
        scheme.tile_columns == kWholeAxis ? "" : text(R"("group_size": {},)", scheme.tile_columns);
    const std::string own =
        text(R"({{"quant_algo": "{}", "kv_cache_quant_algo": {}, {} {} "exclude_modules": {}}})",
             algorithm_.name, fp8_kv_cache ? R"("FP8")" : "null", group,
             scheme.format == Format::int4 ? R"("has_zero_point": false, "pre_quant_scale": false,)"
                                           : "",
             excluded);
    folder.write("hf_quant_config.json",
                 Json::parse(text(R"({{"producer": {}}})", kProducer), "modelopt")
                     .dump_with("quantization", Json::parse(own, "modelopt")));
    const std::string section = text(
        R"({{"quant_method": "modelopt", "quant_algo": "{}", "producer": {}, "ignore": {}, {}
             "config_groups": {}, "kv_cache_scheme": {}}})",
        algorithm_.name, kProducer, excluded, group, describe_groups(scheme),
        describe_kv_cache(fp8_kv_cache));
    folder.write("config.json",
                 config.dump_with("quantization_config", Json::parse(section, "modelopt")));
  }

 private:
  const Algorithm& algorithm_;
};

}  // namespace

std::unique_ptr<DialectWriter> modelopt_writer(const Scheme& wanted) {
  return std::make_unique<ModelOptWriter>(wanted);
}

}  // namespace nybble
