#include "support/model_folder.h"

namespace nybble::matrices {
namespace {

using Values = std::vector<float>;

constexpr const char* kNvfp4 = R"({"quant_algo":"NVFP4"})";
constexpr const char* kCompressedNvfp4 =
    R"("type":"float","num_bits":4,"group_size":16,"strategy":"tensor_group")";

MatrixRef matrix(const std::string& module = "m", int64_t rows = 1, int64_t columns = 16) {
  return {module + ".weight", 1, rows, columns};
}

Entries operator+(Entries a, Entries b) {
  b.merge(a);
  return b;
}

// One row of 16 ones, times `global`.
Entries nvfp4(const std::string& module = "m", float global = 1) {
  return {{module + ".weight", bytes({1, 8}, {0x22})},
          {module + ".weight_scale", e4m3({1, 1})},
          {module + ".weight_scale_2", floats({}, {global})}};
}

Entries compressed_nvfp4(const std::string& module, float divisor) {
  return {{module + ".weight_packed", bytes({1, 8}, {0x22})},
          {module + ".weight_scale", e4m3({1, 1})},
          {module + ".weight_global_scale", floats({1}, {divisor})}};
}

::testing::AssertionResult refuses_matrix(const std::string& config, const Entries& entries,
                                          const std::vector<std::string>& words) {
  return refuses([&] { Folder(config, entries).read(matrix()); }, words);
}

// The values of a matrix, from a function of row and column.
Values table(int64_t rows, int64_t columns, const auto& value) {
  Values values;
  for (int64_t i = 0; i < rows * columns; ++i)
    values.push_back(static_cast<float>(value(i / columns, i % columns)));
  return values;
}

TEST(Dialects, FusedProjectionsKeepTheirOwnGlobalScales) {
  const Folder multiplied(kNvfp4, nvfp4("gate", 1 / 1000.0F) + nvfp4("up", 1 / 2140.0F));
  const Folder divided(compressed(kCompressedNvfp4),
                       compressed_nvfp4("gate", 1000) + compressed_nvfp4("up", 2140));
  for (const Folder* folder : {&multiplied, &divided}) {
    const auto source = folder->open().weights();
    Weight fused = whole_weight(*source, matrix("gate"));
    fused.slices.push_back({matrix("up"), 0, 1});
    fused.rows = 2;
    EXPECT_EQ(values_of(WeightReader(source).read(fused, 0, 2)),
              table(2, 16, [](auto row, auto) { return 1 / (row == 0 ? 1000.0F : 2140.0F); }));
  }
}

TEST(Dialects, AMissingOrUnusableInputScaleIsReportedAndLeavesTheWeightsUsable) {
  for (const float scale : {0.0F, 1e-42F, NAN, -1.0F}) {
    const Folder folder(kNvfp4, nvfp4() + Entries{{"m.input_scale", floats({}, {scale})}});
    const InputQuantization input = *folder.open().input_quantization(matrix());
    EXPECT_EQ(input.amax, 0);
    EXPECT_TRUE(input.substitution.starts_with("m.input_scale is unusable"));
    EXPECT_EQ(folder.read(matrix()), Values(16, 1));
  }
  const Folder folder(kNvfp4,
                      nvfp4() + nvfp4("n") + Entries{{"n.input_scale", floats({1}, {0.5})}});
  EXPECT_TRUE(folder.open().input_quantization(matrix())->substitution.starts_with(
      "m.input_scale is missing"));
  EXPECT_EQ(folder.open().input_quantization(matrix("n"))->amax, 1344);
  EXPECT_EQ(folder.open().input_quantization(matrix("n"))->substitution, "");
}

TEST(Dialects, NaNIsRefusedByTheNameOfItsTensor) {
  EXPECT_TRUE(refuses_matrix(kNvfp4, nvfp4() + Entries{{"m.weight_scale", e4m3({1, 1}, {0x7F})}},
                             {"m.weight_scale:", "NaN"}));
  EXPECT_TRUE(refuses_matrix(kNvfp4, nvfp4() + Entries{{"m.weight_scale", e4m3({1, 1}, {0xB8})}},
                             {"m.weight_scale:", "negative"}));
  EXPECT_TRUE(refuses_matrix(kNvfp4, nvfp4("m", NAN), {"m.weight_scale_2", "nan"}));
  EXPECT_TRUE(refuses_matrix(compressed(kCompressedNvfp4), compressed_nvfp4("m", 0),
                             {"m.weight_global_scale"}));
  EXPECT_TRUE(
      refuses_matrix(R"({"quant_algo":"FP8"})",
                     {{"m.weight", e4m3({1, 16}, {0, 0xFF})}, {"m.weight_scale", floats({})}},
                     {"m.weight:", "NaN"}));
  EXPECT_TRUE(
      refuses_matrix(R"({"quant_algo":"MXFP8"})",
                     {{"m.weight", e4m3({1, 16})}, {"m.weight_scale", bytes({1, 1}, {0xFF})}},
                     {"m.weight_scale:", "NaN"}));
  EXPECT_TRUE(refuses_matrix("null", {{"m.weight", floats({1, 16}, {1, INFINITY})}},
                             {"m.weight:", "infinity"}));
}

TEST(Dialects, ExcludedAndUnlistedModulesLoadAsStored) {
  const Folder folder(R"({"quant_algo":"NVFP4","exclude_modules":["*.self_attn.q_proj"]})",
                      nvfp4() + nvfp4("b.self_attn.q_proj") +
                          Entries{{"a.self_attn.q_proj.weight", floats({1, 16}, {2})},
                                  {"unlisted.weight", floats({1, 16}, {3})}});
  EXPECT_EQ(folder.read(matrix("a.self_attn.q_proj")), Values(16, 2));
  EXPECT_EQ(folder.read(matrix("unlisted")), Values(16, 3));
  EXPECT_FALSE(folder.open().input_quantization(matrix("unlisted")));
  EXPECT_TRUE(refuses([&] { folder.read(matrix("b.self_attn.q_proj")); },
                      {"b.self_attn.q_proj.weight", "config.json leaves it unquantized"}));
}

TEST(Dialects, ConfigsThatContradictTheTensorsAreRefused) {
  const Entries plain{{"m.weight", floats({1, 16})}};
  EXPECT_TRUE(refuses_matrix("null", nvfp4(), {"m.weight", "no quantization is declared"}));
  EXPECT_TRUE(refuses_matrix(kNvfp4, plain, {"config.json", "stored unquantized"}));
  EXPECT_TRUE(refuses_matrix(R"({"quant_algo":"FP8"})", nvfp4(),
                             {"m.weight: expected F8_E4M3 [16], found U8 [1, 8]", "declares fp8"}));
  EXPECT_TRUE(refuses_matrix(kNvfp4, nvfp4() + plain, {"m.weight", "m.weight_scale"}));
  EXPECT_TRUE(refuses_matrix(kNvfp4, {{"m.weight", bytes({1, 8}, {0})}},
                             {"m.weight_scale", "no such tensor"}));
  EXPECT_TRUE(refuses_matrix(kNvfp4, nvfp4() + Entries{{"m.weight_scale", e4m3({1, 2})}},
                             {"m.weight_scale", "[1, 2]"}));
  EXPECT_TRUE(refuses_matrix(
      R"({"quant_algo":"MIXED_PRECISION","quantized_layers":{"m":{"quant_algo":"FP8"}}})",
      nvfp4("n") + plain, {"m.weight: expected fp8"}));
  const Folder folder(kNvfp4, nvfp4());
  folder.write("hf_quant_config.json", R"({"quantization":{"quant_algo":"FP8"}})");
  EXPECT_TRUE(refuses([&] { folder.open(); }, {"hf_quant_config.json", "NVFP4 as in config.json"}));
}

TEST(Dialects, SchemesOutsideOurFormatsAreRefusedWithTheReason) {
  const std::map<std::string, std::string> reasons{
      {R"({"quant_algo":"NVFP3"})", "quant_algo: expected one of NVFP4"},
      {R"({"quant_algo":"NVFP4_SVD"})", "low-rank"},
      {R"({"quant_algo":"NVFP4","kv_cache_quant_algo":"FP2"})", "kv_cache_quant_algo"},
      {R"({"quant_algo":"NVFP4","ignore":["re:("]})", "regular expression"},
      {R"({"quant_algo":"NVFP4","ignore":["re:(a?){30000}"]})", "short regular expression"},
      {R"({"quant_method":"gptq"})", "found \"gptq\""},
      {R"({"quant_method":"fp8","fmt":"e5m2"})", "e4m3"},
      {R"({"quant_method":"fp8","weight_block_size":[128,0]})", "weight_block_size[1]"},
      {compressed(R"("num_bits":3)"), "3-bit integer"},
      {compressed(R"("num_bits":4,"group_size":16)"), "multiple of 32"},
      {compressed(R"("group_size":128,"actorder":"group")"), "actorder"},
      {compressed("", R"("transform_config":{"config_groups":{"u":1}},)"), "rotations"},
      {compressed("", R"("sparsity_config":{"format":"sparse-24-bitmask"},)"), "sparsity_config"}};
  for (const auto& [config, reason] : reasons)
    EXPECT_TRUE(refuses_matrix(config, nvfp4(), {reason}));
}

TEST(Dialects, APatternThatWouldBacktrackForeverIsHarmless) {
  const std::string module(60, 'a');
  const Folder folder(compressed(kCompressedNvfp4, R"("ignore":["re:(a*)*b"],)"),
                      compressed_nvfp4(module, 1));
  EXPECT_EQ(folder.read(matrix(module)), Values(16, 1));
}

TEST(ModelOpt, MixedPrecisionGivesEachModuleItsFormat) {
  const Folder folder(
      R"({"quant_algo":"MIXED_PRECISION","quantized_layers":{"q":{"quant_algo":"FP8"},
          "experts":{"quant_algo":"W4A16_NVFP4","group_size":16}}})",
      nvfp4("experts.3.up", 5) + Entries{{"q.weight", e4m3({1, 16})},
                                         {"q.weight_scale", floats({}, {2})},
                                         {"q.input_scale", floats({}, {1})}});
  EXPECT_EQ(folder.read(matrix("q")), Values(16, 2));
  EXPECT_EQ(folder.read(matrix("experts.3.up")), Values(16, 5));
  EXPECT_EQ(folder.open().input_quantization(matrix("q"))->amax, 448);
  EXPECT_FALSE(folder.open().input_quantization(matrix("experts.3.up")));
}

TEST(ModelOpt, StackedExpertsArePackedAlongTheirMiddleAxis) {
  // Three outputs, whose column pairs are (1, 2), (3, 4) and (6, 0).
  const Folder folder(kNvfp4,
                      {{"e.up", bytes({2, 16, 3}, {0x42, 0x65, 0x07})},
                       {"e.up_weight_scale", e4m3({2, 2, 3}, {0x38, 0x38, 0x38, 0x40, 0x40, 0x48})},
                       {"e.up_weight_scale_2", floats({2}, {1, 10})},
                       {"e.plain", floats({2, 2, 3}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11})}});
  const Values pairs{1, 2, 3, 4, 6, 0};
  EXPECT_EQ(folder.read({"e.up", 2, 3, 32, true}), table(6, 32, [&](auto row, auto column) {
              const float scale = column < 16 ? 1 : (row % 3 == 2 ? 4 : 2);
              return pairs[row % 3 * 2 + column % 2] * scale * (row < 3 ? 1 : 10);
            }));
  EXPECT_EQ(values_of(folder.open().weights()->read({"e.plain", 2, 3, 2, true}, 2, 3)),
            (Values{2, 5, 6, 9, 7, 10}));
}

TEST(ModelOpt, AwqPacksPairsOfRowsAndScalesTheInput) {
  const Folder folder(R"({"quant_algo":"W4A16_AWQ","group_size":32})",
                      {{"m.weight", bytes({1, 64}, {0xF1, 0x82})},
                       {"m.weight_scale", floats({2, 2}, {1, 2, 3, 4})},
                       {"m.pre_quant_scale", floats({64}, {7})}});
  const Values codes{1, 2, -1, -8};
  EXPECT_EQ(folder.read(matrix("m", 2, 64)), table(2, 64, [&](auto row, auto column) {
              const int64_t scale = 1 + 2 * row + column / 32;
              return codes[2 * row + column % 2] * static_cast<float>(scale);
            }));
  EXPECT_EQ(folder.read(*folder.open().pre_quant_scale(matrix("m", 2, 64))), Values(64, 7));
}

TEST(ModelOpt, CacheScalesStayDistinctAndAreChecked) {
  const Checkpoint checkpoint =
      Folder(R"({"quant_algo":null,"quant_method":"modelopt","kv_cache_quant_algo":"FP8"})",
             {{"a.k_proj.k_scale", floats({}, {0.05F})},
              {"a.v_proj.v_scale", floats({}, {0.08F})},
              {"b.v_scale", floats({1})},
              {"c.k_scale", floats({}, {NAN})},
              {"d.k_scale", floats({2})}})
          .open();
  EXPECT_FALSE(checkpoint.is_quantized());
  EXPECT_EQ(checkpoint.kv_scales("a").key, 0.05F);
  EXPECT_EQ(checkpoint.kv_scales("a").value, 0.08F);
  EXPECT_FALSE(checkpoint.kv_scales("b").key);
  EXPECT_TRUE(refuses([&] { checkpoint.kv_scales("c"); }, {"c.k_scale", "finite"}));
  EXPECT_TRUE(refuses([&] { checkpoint.kv_scales("d"); }, {"d.k_scale", "all heads"}));
}

TEST(CompressedTensors, TheTensorsChooseAmongOverlappingGroups) {
  const Folder folder(
      R"({"quant_method":"compressed-tensors","format":"mixed-precision","config_groups":{
          "a":{"targets":["re:.*_proj$"],"weights":{"type":"float","strategy":"channel"}},
          "b":{"targets":["re:.*up"],"weights":{)" +
          std::string(kCompressedNvfp4) + "}}}}",
      compressed_nvfp4("up_proj", 0.25) + Entries{{"q_proj.weight", e4m3({2, 16})},
                                                  {"q_proj.weight_scale", floats({2, 1}, {1, 2})}});
  EXPECT_TRUE(folder.open().has("up_proj.weight"));
  EXPECT_EQ(folder.read(matrix("up_proj")), Values(16, 4));
  EXPECT_EQ(folder.read(matrix("q_proj", 2)), table(2, 16, [](auto row, auto) { return row + 1; }));
}

TEST(CompressedTensors, PackedIntegersMayBeRaggedAndHaveAZeroPointPerChannel) {
  const Folder folder(compressed(R"("num_bits":4,"strategy":"channel","symmetric":false)"),
                      {{"m.weight_packed", entry<uint32_t>("I32", {9, 17}, {0x76543210})},
                       {"m.weight_scale", floats({9, 1}, {2})},
                       {"m.weight_zero_point", entry<uint32_t>("I32", {2, 1}, {0x76543210, 8})}});
  EXPECT_EQ(folder.read(matrix("m", 9, 131)),
            table(9, 131, [](auto row, auto column) { return 2 * (column % 8 - row); }));
}

TEST(GptOss, BlocksHaveOneRowPerOutput) {
  const Folder folder(R"({"quant_method":"mxfp4"})",
                      {{"mlp.experts.up_blocks", bytes({2, 3, 2, 16}, {0xA2})},
                       {"mlp.experts.up_scales", bytes({2, 3, 2}, {127, 128, 129, 130, 131})}});
  EXPECT_EQ(folder.read({"mlp.experts.up", 2, 3, 64, true}),
            table(6, 64, [](auto row, auto column) {
              return (column % 2 == 0 ? 1 : -1) * (1 << (2 * row + column / 32) % 5);
            }));
}

TEST(BlockFp8, InverseScalesMultiplyAndEdgeTilesAreShort) {
  const Folder folder(
      R"({"quant_method":"fp8","weight_block_size":[128,128],"modules_to_not_convert":["gate"]})",
      {{"mlp.gate_proj.weight", e4m3({130, 140})},
       {"mlp.gate_proj.weight_scale_inv", floats({2, 2}, {1, 2, 3, 4})}});
  EXPECT_EQ(
      values_of(folder.open().weights()->read(matrix("mlp.gate_proj", 130, 140), 127, 3)),
      table(3, 140, [](auto row, auto column) { return 1 + (row == 0 ? 0 : 2) + column / 128; }));
}

TEST(BlockFp8, WithoutTilesThereIsOneScale) {
  const Folder folder(R"({"quant_method":"fp8","activation_scheme":"static"})",
                      {{"m.weight", e4m3({1, 16})},
                       {"m.weight_scale", floats({}, {3})},
                       {"m.input_scale", floats({}, {2})}});
  EXPECT_EQ(folder.read(matrix()), Values(16, 3));
  EXPECT_EQ(folder.open().input_quantization(matrix())->amax, 896);
}

}  // namespace
}  // namespace nybble::matrices
