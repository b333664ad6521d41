// The quantization configs of published models, asked through random weights.

#include "support/model_folder.h"

namespace nybble::matrices {
namespace {

namespace fs = std::filesystem;

struct Expectation {
  std::string file;
  std::string module;
  Format format;
  std::optional<Format> input;
};

const std::vector<Expectation>& expectations() {
  using enum Format;
  const std::string text = "model.language_model.layers.";
  static const std::vector<Expectation> all{
      {"MiniMax", "model.layers.0.block_sparse_moe.experts.0.w1", fp8_block, fp8_block},
      {"MiniMax", "model.layers.0.block_sparse_moe.gate", bf16},
      {"Qwen3-30B", "model.layers.3.mlp.experts.5.gate_proj", fp8_block, fp8_block},
      {"Qwen3-32B", "model.layers.3.mlp.up_proj", fp8, fp8},
      {"Qwen3-32B", "lm_head", bf16},
      {"V3.2", "model.layers.3.self_attn.o_proj", fp8_block, fp8_block},
      {"V3.2", "lm_head", bf16},
      {"granite", "model.layers.3.mlp.up_proj", fp8_channel, fp8_channel},
      {"scout", "language_model.model.layers.0.feed_forward.experts.1.up_proj", fp8_channel,
       fp8_channel},
      {"scout", "language_model.model.layers.0.self_attn.q_proj", bf16},
      {"K2.5", "model.layers.3.mlp.experts.0.up_proj", int4},
      {"K2.5", "model.layers.0.mlp.up_proj", bf16},
      {"K3", "model.layers.3.mlp.experts.0.up_proj", mxfp4},
      {"K3", "model.layers.3.self_attn.q_proj", bf16},
      {"V4", "layers.3.ffn.experts.7.w1", nvfp4, nvfp4},
      {"V4", "layers.3.attn.wq_a", fp8_block, fp8_block},
      {"GLM", "model.layers.10.mlp.experts.0.up_proj", nvfp4, nvfp4},
      {"GLM", "model.layers.1.mlp.up_proj", bf16},
      {"Gemma", text + "1.mlp.up_proj", nvfp4, nvfp4},
      {"Gemma", text + "1.self_attn.q_proj", bf16},
      {"Llama-3.1", "model.layers.3.mlp.up_proj", fp8, fp8},
      {"235B", "model.layers.3.mlp.experts.0.gate_proj", nvfp4, nvfp4},
      {"3.6-27B", "lm_head", nvfp4},
      {"3.6-27B", text + "0.linear_attn.in_proj_z", fp8, fp8},
      {"3.6-35B", text + "0.mlp.experts.9.up_proj", nvfp4},
      {"3.6-35B", text + "0.linear_attn.in_proj_a", bf16},
      {"gpt-oss", "model.layers.0.mlp.experts.gate_up_proj", mxfp4},
      {"gpt-oss", "model.layers.0.self_attn.q_proj", bf16},
      {"qwen38", text + "55.mlp.up_proj", nvfp4, nvfp4},
      {"qwen38", text + "56.mlp.up_proj", fp8_channel, fp8_channel},
      {"qwen38", text + "0.linear_attn.out_proj", fp8_channel, fp8_channel},
  };
  return all;
}

using PublishedConfigs = WithData;

TEST_F(PublishedConfigs, GiveEachModuleItsFormat) {
  for (const fs::path& path : fs::directory_iterator(data_ + "/quant-configs")) {
    if (path.extension() != ".json") continue;
    const std::string name = path.filename();
    const Folder folder;
    fs::copy_file(path,
                  folder.path() + (name.ends_with("hf_quant_config.json") ? "/hf_quant_config.json"
                                                                          : "/config.json"),
                  fs::copy_options::overwrite_existing);
    const Checkpoint checkpoint = Checkpoint::random(folder.path());
    int checked = 0;
    for (const Expectation& expected : expectations()) {
      if (name.find(expected.file) == std::string::npos) continue;
      SCOPED_TRACE(name + " " + expected.module);
      const MatrixRef matrix{expected.module + ".weight", 1, 256, 256};
      EXPECT_EQ(to_string(checkpoint.weights()->format(matrix)), to_string(expected.format));
      const auto input = checkpoint.input_quantization(matrix);
      EXPECT_EQ(input ? std::optional(input->format) : std::nullopt, expected.input);
      ++checked;
    }
    EXPECT_GT(checked, 0) << name;
  }
}

TEST_F(PublishedConfigs, OpenWithoutWeights) {
  for (const fs::path& path : fs::directory_iterator(data_ + "/model-configs")) {
    if (!fs::is_directory(path)) continue;
    const std::string name = path.filename();
    const Checkpoint checkpoint = Checkpoint::random(path);
    const bool is_named_quantized = name.find("FP") != std::string::npos;
    EXPECT_TRUE(checkpoint.is_quantized() || !is_named_quantized) << name;
  }
}

TEST(RandomWeights, AreGeneratedInTheFormatAskedForExceptAtTheEnds) {
  const auto weights = Checkpoint::random(Folder().path(), Format::mxfp4).weights();
  EXPECT_EQ(weights->format({"model.layers.0.mlp.gate_proj.weight", 1, 8, 64}), Format::mxfp4);
  for (const char* name : {"model.embed_tokens.weight", "lm_head.weight", "a.mlp.gate.weight"}) {
    EXPECT_EQ(weights->format({name, 1, 8, 64}), Format::bf16) << name;
  }
}

}  // namespace
}  // namespace nybble::matrices
