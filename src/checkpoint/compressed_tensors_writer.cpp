// Writes what compressed-tensors saves.

#include "checkpoint/dialect.h"
#include "checkpoint/dialect_writer.h"
#include "core/error.h"
#include "core/numeric.h"

namespace nybble {
namespace {

class CompressedTensorsWriter final : public DialectWriter {
 public:
  CompressedTensorsWriter(const Scheme& wanted, DType model_dtype) {
    scheme = wanted;
    scale_dtype = model_dtype;  // Its readers would round them to this.
  }

  MatrixLayout lay_out(const MatrixRef& matrix) const override {
    MatrixLayout layout = plain_layout(matrix, scheme, scale_dtype);
    const Element element = scheme.encoding().element;
    if (element == Element::e2m1) layout.codes.name += "_packed";
    if (packs_integers()) {
      const int64_t words = ceil_div(matrix.columns * bits_per_code(element), 32);
      layout.packing = Packing::offset_rows;
      layout.codes = {matrix.name + "_packed", "I32", {matrix.rows, words}};
      layout.shape = {sibling_of(matrix.name, "weight_shape"), "I64", {2}};
    }
    if (scheme.format == Format::nvfp4) {
      layout.divides = true;
      layout.tensor_scale = {sibling_of(matrix.name, "weight_global_scale"), "F32"};
      if (scheme.input) layout.input_scale = {sibling_of(matrix.name, "input_global_scale"), "F32"};
    }
    if (layout.tensor_scale) layout.tensor_scale->shape = {1};
    if (layout.input_scale) layout.input_scale->shape = {1};
    return layout;
  }

  TensorSpec kv_scale(const std::string& attention_module, char which) const override {
    return {text("{}.{}_scale", attention_module, which), stored_name(scale_dtype), {1}};
  }

  void write_configs(const OutputFolder& folder, const Json& config,
                     const std::vector<std::string>& unquantized_modules,
                     bool fp8_kv_cache) const override {
    const std::string format = text(R"(, "format": "{}")", format_name());
    const std::string section =
        text(R"({{"quant_method": "compressed-tensors", "quantization_status": "compressed"{},
                  "config_groups": {}, "ignore": {}, "kv_cache_scheme": {}}})",
             format, describe_groups(scheme, format), Json::quote(unquantized_modules),
             describe_kv_cache(fp8_kv_cache));
    folder.write("config.json", config.dump_with("quantization_config",
                                                 Json::parse(section, "compressed-tensors")));
  }

 private:
  bool packs_integers() const {
    return scheme.format == Format::int4 || (scheme.format == Format::int8 && !scheme.input);
  }

  std::string format_name() const {
    if (packs_integers()) return "pack-quantized";
    if (scheme.encoding().element == Element::e2m1)
      return text("{}-pack-quantized", to_string(scheme.format));
    if (scheme.format == Format::mxfp8) return "mxfp8-quantized";
    return scheme.format == Format::int8 ? "int-quantized" : "float-quantized";
  }
};

}  // namespace

std::unique_ptr<DialectWriter> compressed_tensors_writer(const Scheme& wanted, DType model_dtype) {
  return std::make_unique<CompressedTensorsWriter>(wanted, model_dtype);
}

}  // namespace nybble
