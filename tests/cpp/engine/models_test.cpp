#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "engine/model_folder.h"
#include "nybble/llm.h"
#include "support/refusals.h"

namespace nybble {
namespace {

using test::Fields;
using test::ModelFolder;

ModelReport explain_with(const Fields& changes, const ModelOptions& options = {}) {
  return explain_model(ModelFolder(changes).path(), options, 1, "cpu");
}

int64_t parameters_in(const ModelReport& report, const std::string& format = {}) {
  int64_t count = 0;
  for (const FormatReport& entry : report.step.formats) {
    if (format.empty() || entry.format == format) count += entry.parameters;
  }
  return count;
}

TEST(Models, BadOrUnimplementedFieldsAreRefusedByName) {
  const std::vector<std::pair<std::string, std::string>> fields{
      {"architectures", R"(["GPT2LMHeadModel"])"},
      {"hidden_size", "0"},
      {"hidden_size", "null"},
      {"vocab_size", R"("many")"},
      {"num_hidden_layers", "1000000000"},
      {"num_key_value_heads", "3"},
      {"head_dim", "63"},
      {"num_experts_per_tok", "9"},
      {"decoder_sparse_step", "0"},
      {"rms_norm_eps", "-1"},
      {"hidden_act", R"("mish")"},
      {"partial_rotary_factor", "0.5"},
      {"final_logit_softcapping", "30.0"},
      {"rope_scaling", R"({"type": "dynamic", "factor": 2})"},
      {"rope_scaling", R"({"rope_type": "llama3"})"},
      {"rope_parameters", R"({"long_factor": [8, 12, 12]})"},
      {"rope_parameters", R"({"full_attention": {"rope_theta": 100}})"},
  };
  for (const auto& [name, value] : fields) EXPECT_REFUSED(explain_with({{name, value}}), name);
}

TEST(Models, QuantizingSparesEmbeddingsRoutersAndTheHead) {
  constexpr int64_t kAttention = 128 * (256 + 128 + 128 + 256);
  constexpr int64_t kExpert = 3 * 64 * 128;
  const ModelReport report = explain_with({}, {.quantize = Format::nvfp4});
  EXPECT_TRUE(report.from_config);
  EXPECT_EQ(parameters_in(report, "nvfp4"), 2 * (kAttention + 8 * kExpert));
  EXPECT_EQ(report.bytes_per_expert, 2 * kExpert * 9 / 16);
  EXPECT_EQ(report.kv_bytes_per_token, 2 * 2 * 128 * 2);

  const int64_t quantized = 2 * (kAttention + 2 * kExpert) * 9 / 16;
  const int64_t head_routers_and_one_row = (ModelFolder::kVocabulary + 2 * 8 + 1) * 128 * 2;
  const int64_t norms_and_frequencies = (5 * 128 + 4 * 64) * 2 + 2 * 32 * 4;
  EXPECT_EQ(report.weight_bytes_per_token,
            quantized + head_routers_and_one_row + norms_and_frequencies);
}

TEST(Models, QuantizingAQuantizedCheckpointSaysSo) {
  const Fields fp8{
      {"quantization_config", R"({"quant_method": "fp8", "weight_block_size": [128, 128]})"}};
  EXPECT_REFUSED(explain_with(fp8, {.quantize = Format::int4}), "already quantized");
  const test::Warnings warnings;
  explain_with(fp8, {.quantize = Format::fp8_block});
  EXPECT_TRUE(warnings.contain("nothing to do"));
}

TEST(Models, ATiedHeadIsHeldOnce) {
  EXPECT_EQ(parameters_in(explain_with({})) -
                parameters_in(explain_with({{"tie_word_embeddings", "true"}})),
            ModelFolder::kVocabulary * 128);
}

TEST(Models, YarnExtendsTheContext) {
  const Fields yarn{{"rope_scaling", R"({"rope_type": "yarn", "factor": 4.0,
                                         "original_max_position_embeddings": 2048})"}};
  EXPECT_EQ(explain_with(yarn).max_context, 8192);
}

TEST(Models, PublishedConfigsHaveTheirPublishedSizesOnEveryTarget) {
  const char* data = std::getenv("NYBBLE_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
  struct Published {
    const char* name;
    double parameters;
    const char* main_format;
  };
  for (const auto& [name, parameters, main_format] : {
           Published{"Meta-Llama-3.1-8B", 8.03e9, "bf16"},
           Published{"Qwen2.5-7B-Instruct", 7.61e9, "bf16"},
           Published{"Qwen3-0.6B", 0.596e9, "bf16"},
           Published{"Qwen3-8B", 8.19e9, "bf16"},
           Published{"Qwen3-30B-A3B-FP8", 30.5e9, "fp8-block"},
           Published{"Qwen3-30B-A3B-NVFP4", 30.5e9, "nvfp4"},
           Published{"Qwen3-VL-8B-Instruct", 8.19e9, "bf16"},
           Published{"gpt-oss-20b", 20.91e9, "mxfp4"},
           Published{"gpt-oss-120b", 116.83e9, "mxfp4"},
       }) {
    for (const char* target : {"cpu", "h100"}) {
      SCOPED_TRACE(std::string(name) + " on " + target);
      const ModelReport report =
          explain_model(std::string(data) + "/model-configs/" + name, {}, 1, target);
      EXPECT_NEAR(parameters_in(report), parameters, parameters * 2e-3);
      EXPECT_EQ(report.step.formats.front().format, main_format);
      // The passes leave no part of an attention or a gated layer as an op of its own.
      for (const char* op : {"concat", "rope", "activate", "binary", "cast"}) {
        EXPECT_EQ(std::ranges::count(report.step.ops, op, &OpReport::op), 0) << op;
      }
    }
  }
}

TEST(Models, EveryPublishedConfigIsPlannedOrRefusedByItsArchitecture) {
  const char* data = std::getenv("NYBBLE_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "NYBBLE_TEST_DATA is not set";
  const test::Warnings warnings;
  const std::filesystem::path configs = std::filesystem::path(data) / "model-configs";
  const auto explain = [](const std::string& folder) {
    return explain_model(folder, {}, 1, "h100");
  };
  for (const auto& entry : std::filesystem::directory_iterator(configs)) {
    if (!entry.is_directory() || entry.path().filename().string().starts_with("gemma")) continue;
    EXPECT_EQ(std::ranges::count(explain(entry.path()).step.ops, "rope", &OpReport::op), 0)
        << entry;
  }
  EXPECT_REFUSED(explain(configs / "gemma-4-26B-A4B"), "architectures", "Gemma4");
  EXPECT_EQ(explain(configs / "DeepSeek-V3").kv_bytes_per_token, 61 * (512 + 64) * 2);
}

}  // namespace
}  // namespace nybble
