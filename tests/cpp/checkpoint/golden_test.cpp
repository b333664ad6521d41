#include "backends/cuda/matmul/block_scales.h"
#include "checkpoint/stored_source.h"
#include "formats/scalars.h"
#include "formats/shapes.h"
#include "support/model_folder.h"

namespace nybble::matrices {
namespace {

Tensor bytes_of(const StoredTensor& x) { return x.elements(0, element_count(x.shape)); }

Tensor array_of(const StoredTensor& x) {
  return view_of(bytes_of(x), 0, *x.float_dtype(), x.shape);
}

std::vector<uint8_t> list_of(const Tensor& x) {
  return {x.as<uint8_t>(), x.as<uint8_t>() + x.bytes()};
}

std::string modelopt(const std::string& algorithm) {
  return R"({"quant_algo":")" + algorithm + "\"}";
}

class Golden : public WithData {
 protected:
  TensorMap file(const std::string& name) const {
    return read_safetensors(data_ + "/golden/" + name + ".safetensors");
  }

  // Decodes a [16, 256] case with the published tables alone.
  std::vector<float> decode(const TensorMap& tensors, const std::string& name) const {
    const TensorMap tables = file("scalar_tables");
    const auto part = [&](const char* suffix) { return find_tensor(tensors, name + suffix); };
    const auto values = [&](const StoredTensor& x, const char* byte_table) {
      if (x.float_dtype()) return x.floats();
      const int bits = &x != part(".weight_scale") && x.bytes == 2048 ? 4 : 8;
      const std::vector<float> table =
          tables.at(x.dtype == "F8_E4M3" ? "decode.e4m3" : byte_table).floats();
      std::vector<float> result;
      for (const int byte : list_of(bytes_of(x))) {
        for (int shift = 0; shift < 8; shift += bits) {
          const int code = byte >> shift & ((1 << bits) - 1);
          if (x.dtype == "I32") {
            result.push_back(static_cast<float>(code - (1 << (bits - 1))));
          } else {
            result.push_back(x.dtype == "I8" ? static_cast<float>(static_cast<int8_t>(code))
                                             : table[code]);
          }
        }
      }
      return result;
    };
    const StoredTensor* codes =
        part(".weight") != nullptr ? part(".weight") : part(".weight_packed");
    std::vector<float> result = values(*codes, "decode.e2m1");
    const std::vector<float> scales = values(*part(".weight_scale"), "decode.e8m0");
    float global = 1;
    if (const auto* factor = part(".weight_scale_2")) global = factor->floats()[0];
    if (const auto* divisor = part(".weight_global_scale")) global = 1 / divisor->floats()[0];
    for (size_t i = 0; i < result.size(); ++i) {
      if (const auto* zeros = part(".weight_zero_point")) {
        const uint32_t word = *zeros->elements(i / 256 / 8 * 2 + i % 256 / 128, 1).as<uint32_t>();
        result[i] -= static_cast<float>(word >> (i / 256 % 8 * 4) & 15) - 8;
      }
      result[i] *= scales[i * scales.size() / result.size()] * global;
    }
    return result;
  }
};

TEST_F(Golden, ScalarsEqualTheTables) {
  const TensorMap tables = file("scalar_tables");
  for (const auto& [name, decode] : {std::pair("decode.e2m1", &decode_e2m1),
                                     {"decode.e4m3", &decode_e4m3},
                                     {"decode.e8m0", &decode_e8m0}}) {
    const std::vector<float> table = tables.at(name).floats();
    for (size_t code = 0; code < table.size(); ++code) {
      const float found = decode(code);
      ASSERT_TRUE(std::isnan(table[code]) ? std::isnan(found) : found == table[code])
          << name << code;
    }
  }
  for (const auto& [name, encode] :
       {std::pair("encode_bf16.e2m1", &encode_e2m1), {"encode_bf16.e4m3", &encode_e4m3}}) {
    const std::vector<uint8_t> table = list_of(bytes_of(tables.at(name)));
    for (size_t bits = 0; bits < table.size(); ++bits) {
      const float x = decode_bf16(bits);
      ASSERT_TRUE(std::isnan(x) || encode(x) == table[bits]) << name << " " << x;
    }
  }
}

TEST_F(Golden, EncodingEqualsModelOptBitForBit) {
  for (const auto& [name, format] : {std::pair("modelopt_nvfp4", Format::nvfp4),
                                     {"modelopt_mxfp8", Format::mxfp8},
                                     {"modelopt_fp8_tensor", Format::fp8},
                                     {"modelopt_fp8_channel", Format::fp8_channel},
                                     {"modelopt_int8_channel", Format::int8}}) {
    const TensorMap expected = file(name);
    for (const auto& [input, x] : file("inputs")) {
      SCOPED_TRACE(name + (" " + input));
      const QuantizedTensor q = quantize(array_of(x), format);
      EXPECT_EQ(list_of(q.codes), list_of(bytes_of(expected.at(input + ".weight"))));
      EXPECT_EQ(list_of(q.scales), list_of(bytes_of(expected.at(input + ".weight_scale"))));
      EXPECT_EQ(q.scales.shape, expected.at(input + ".weight_scale").shape);
      if (!q.global_scale) continue;
      EXPECT_EQ(values_of(*q.global_scale), expected.at(input + ".weight_scale_2").floats());
    }
  }
}

TEST_F(Golden, RaggedTilesEqualModelOptBitForBit) {
  const TensorMap expected = file("modelopt_fp8_block128");
  const QuantizedTensor q = quantize(array_of(expected.at("input")), Format::fp8_block);
  EXPECT_EQ(list_of(q.codes), list_of(bytes_of(expected.at("weight"))));
  EXPECT_EQ(values_of(q.scales), expected.at("weight_scale").floats());
  EXPECT_EQ(q.scales.shape, expected.at("weight_scale").shape);

  const Folder folder(modelopt("fp8_pb_wo"),
                      {{"m.weight", e4m3(q.shape, list_of(q.codes))},
                       {"m.weight_scale", floats(q.scales.shape, values_of(q.scales))}});
  EXPECT_EQ(folder.read({"m.weight", 1, 160, 288}), values_of(q.dequantize()));
}

TEST_F(Golden, Mxfp4EqualsTorchaoButForTheSignOfZero) {
  const TensorMap expected = file("torchao_mxfp4_rceil");
  for (const auto& [input, x] : file("inputs")) {
    const QuantizedTensor q = quantize(array_of(x), Format::mxfp4);
    EXPECT_EQ(list_of(q.scales), list_of(bytes_of(expected.at(input + ".weight_scale")))) << input;
    EXPECT_EQ(values_of(q.dequantize()), decode(expected, input)) << input;
  }
}

TEST_F(Golden, Int4EqualsCompressedTensors) {
  const TensorMap expected = file("ct_int4_g128");
  for (const auto& [input, x] : file("inputs")) {
    const QuantizedTensor q = quantize(array_of(x), Format::int4);
    EXPECT_EQ(values_of(q.scales), expected.at(input + ".weight_scale").floats()) << input;
    EXPECT_EQ(values_of(q.dequantize()), decode(expected, input)) << input;
  }
}

TEST_F(Golden, EveryProducersFileDecodes) {
  const std::map<std::string, std::string> configs{
      {"modelopt_nvfp4", modelopt("NVFP4")},
      {"modelopt_mxfp4", modelopt("mxfp4")},
      {"modelopt_mxfp8", modelopt("MXFP8")},
      {"modelopt_fp8_tensor", modelopt("FP8")},
      {"modelopt_fp8_channel", modelopt("FP8_PER_CHANNEL_PER_TOKEN")},
      {"modelopt_int8_channel", modelopt("W8A16")},
      {"torchao_nvfp4", modelopt("NVFP4")},
      {"torchao_mxfp4_floor", modelopt("mxfp4")},
      {"torchao_mxfp4_rceil", modelopt("mxfp4")},
      {"torchao_mxfp8_floor", modelopt("MXFP8")},
      {"ct_nvfp4",
       compressed(R"("type":"float","num_bits":4,"group_size":16,"strategy":"tensor_group")")},
      {"ct_mxfp4", compressed(R"("type":"float","num_bits":4,"group_size":32)")},
      {"ct_mxfp8", compressed(R"("type":"float","group_size":32)")},
      {"ct_fp8_channel", compressed(R"("type":"float","strategy":"channel")")},
      {"ct_int8_channel", compressed(R"("strategy":"channel")")},
      {"ct_int8_g128", compressed(R"("group_size":128)")},
      {"ct_int4_g128", compressed(R"("num_bits":4,"group_size":128)")},
      {"ct_int4_g128_asym", compressed(R"("num_bits":4,"group_size":128,"symmetric":false)")}};
  const TensorMap inputs = file("inputs");
  for (const auto& [name, config] : configs) {
    const Json json = Json::parse(R"({"quantization_config":)" + config + "}", name);
    const StoredSource source(file(name), read_dialect(json, {}));
    for (const auto& [input, x] : inputs) {
      SCOPED_TRACE(name + " " + input);
      const MatrixRef matrix{input + ".weight", 1, 16, 256};
      const std::vector<float> expected = decode(source.tensors(), input);
      EXPECT_EQ(values_of(source.read(matrix, 0, 16)), expected);
      EXPECT_EQ(values_of(source.read(matrix, 11, 5)),
                std::vector<float>(expected.begin() + 11L * 256, expected.end()));
      EXPECT_LT(relative_error(expected, x.floats()), 0.25);
    }
  }
}

TEST_F(Golden, BlackwellsScalesLieWhereTorchaoPutsThem) {
  const TensorMap tensors = file("swizzle_128x4");
  ASSERT_FALSE(tensors.empty());
  for (const auto& [name, linear] : tensors) {
    if (!name.ends_with(".linear")) continue;
    const std::vector<uint8_t> scales = list_of(bytes_of(linear));
    const std::vector<uint8_t> expected =
        list_of(bytes_of(tensors.at(name.substr(0, name.find('.')) + ".swizzled")));
    std::vector<uint8_t> swizzled(expected.size());
    const auto blocks = static_cast<int>(linear.shape[1]);
    for (int i = 0; i < std::ssize(scales); ++i) {
      swizzled.at(cuda::swizzled_scale(i / blocks, i % blocks, blocks)) = scales[i];
    }
    EXPECT_EQ(swizzled, expected) << name;
  }
}

TEST_F(Golden, ExportedCheckpointsGiveTheirInputAndCacheScales) {
  const std::string folder = data_ + "/golden/checkpoints/";
  const MatrixRef down{"model.layers.0.mlp.down_proj.weight", 1, 64, 160};
  const auto stored = [&](const std::string& model, const std::string& name) {
    return read_shards(folder + model).at("model.layers.0." + name).floats()[0];
  };
  const std::string llama = "llama-modelopt-nvfp4-kvfp8";
  const Checkpoint checkpoint = Checkpoint::open(folder + llama);
  EXPECT_FLOAT_EQ(checkpoint.input_quantization(down)->amax,
                  stored(llama, "mlp.down_proj.input_scale") * 2688);
  EXPECT_EQ(checkpoint.kv_cache_format(), Format::fp8);
  EXPECT_EQ(checkpoint.kv_scales("model.layers.0.self_attn").value,
            stored(llama, "self_attn.v_proj.v_scale"));
  EXPECT_FLOAT_EQ(Checkpoint::open(folder + "qwen3-ct-nvfp4").input_quantization(down)->amax,
                  2688 / stored("qwen3-ct-nvfp4", "mlp.down_proj.input_global_scale"));
}

TEST_F(Golden, TransposedExpertsHaveTheDeviationThatTheyWereDrawnWith) {
  const MatrixRef experts{"model.layers.1.feed_forward.experts.gate_up_proj", 3, 96, 64, true};
  const Checkpoint checkpoint =
      Checkpoint::open(data_ + "/golden/checkpoints/llama4-modelopt-nvfp4");
  const Rows rows = checkpoint.weights()->read(experts, 0, 288);
  double squares = 0;
  for (const float x : values_of(rows)) squares += x * x;
  EXPECT_NEAR(std::sqrt(squares / (288 * 64)), checkpoint.config().get<double>("initializer_range"),
              0.01);
}

}  // namespace
}  // namespace nybble::matrices
