#include <sys/stat.h>

#include "support/model_folder.h"

namespace nybble::matrices {
namespace {

constexpr const char* kIndex = "model.safetensors.index.json";

::testing::AssertionResult refuses_file(const std::string& name, const std::string& contents,
                                        const std::vector<std::string>& words) {
  const Folder folder("null",
                      name.ends_with("config.json") ? Entries{{"a", floats({1})}} : Entries{});
  folder.write(name, contents);
  return refuses([&] { folder.open(); }, words);
}

::testing::AssertionResult refuses_header(const std::string& entries, const std::string& word) {
  return refuses_file("model.safetensors", with_length("{" + entries + "}") + "12345678",
                      {"model.safetensors", word});
}

TEST(Json, GivesTypedFieldsAndNamesThemInErrors) {
  const Json json = Json::parse(
      "\xEF\xBB\xBF{\r\n\"a\": {\"n\": 4.0, \"s\": \"Infinity\\\"\", \"l\": [1, Infinity]}}\r\n",
      "f.json");
  EXPECT_EQ(json["a"].get<int64_t>("n"), 4);
  EXPECT_EQ(json["a"].get<std::string>("s"), "Infinity\"");
  EXPECT_GT(json["a"]["l"].as_list<double>()[1], 1e300);
  EXPECT_EQ(json["a"]["n"].as_list<int64_t>(), std::vector<int64_t>{4});
  EXPECT_TRUE(json["b"]["c"].get<bool>("d", true));
  EXPECT_TRUE(refuses([&] { json["a"].get<bool>("n"); },
                      {"f.json: a.n: expected true or false, found 4.0"}));
  EXPECT_TRUE(refuses([&] { json["a"]["l"].as_list<int64_t>(); }, {"a.l[1]", "an integer"}));
  EXPECT_TRUE(refuses([&] { json.get<double>("eps"); }, {"eps", "found nothing"}));
  EXPECT_TRUE(refuses([&] { json["a"]["s"]["x"]; }, {"a.s", "an object"}));
}

TEST(Files, BadConfigsAreRefused) {
  EXPECT_TRUE(refuses_file("config.json", R"({"a": )", {"config.json", "invalid JSON"}));
  EXPECT_TRUE(refuses_file("config.json", R"({"a": 1e999})", {"config.json", "invalid JSON"}));
  EXPECT_TRUE(refuses_file("config.json", "[]", {"config.json", "object"}));
  EXPECT_TRUE(refuses_file("generation_config.json", "", {"generation_config.json", "empty"}));
  EXPECT_TRUE(refuses_file("config.json", std::string(1'000'000, '['), {"nested more than 64"}));
}

TEST(Files, MissingWeightsAreRefusedWithTheReason) {
  EXPECT_TRUE(
      refuses([] { Checkpoint::open("no/such/model"); }, {"no/such/model", "no such folder"}));
  EXPECT_TRUE(refuses_file("README.md", "x", {"no weights"}));
  EXPECT_TRUE(refuses_file("model-q4.gguf", "GGUF", {"model-q4.gguf", "GGUF"}));
  EXPECT_TRUE(refuses_file("pytorch_model.bin", "PK", {"pytorch_model.bin", "pickle"}));
  EXPECT_TRUE(refuses_file("model-00001-of-00002.safetensors", "x", {kIndex, "missing"}));
  EXPECT_TRUE(refuses_file("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid",
                           {"Git LFS"}));
  EXPECT_TRUE(refuses_file("model.safetensors", "<html>Not found</html>", {"not a safetensors"}));
}

TEST(Files, ANamedPipeIsRefusedWithoutWaiting) {
  const Folder folder;
  ASSERT_EQ(mkfifo((folder.path() + "/model.safetensors").c_str(), 0600), 0);
  EXPECT_TRUE(refuses([&] { folder.open(); }, {"regular file"}));
}

TEST(Files, AFileCutOffAnywhereIsRefused) {
  const std::string whole = safetensors({{"a", floats({2, 3})}, {"b", floats({})}});
  for (size_t size = 1; size < whole.size(); ++size) {
    ASSERT_TRUE(refuses_file("model.safetensors", whole.substr(0, size), {"cut off"})) << size;
  }
}

TEST(Files, HeadersThatDoNotDescribeTheDataAreRefused) {
  const auto one = [](const std::string& dtype, const std::string& shape,
                      const std::string& range) {
    return text(R"({{"dtype":"{}","shape":{},"data_offsets":{}}})", dtype, shape, range);
  };
  const std::string first_half = one("F32", "[1]", "[0,4]");
  EXPECT_TRUE(refuses_header("\"a\":" + one("F31", "[2]", "[0,8]"), "a.dtype"));
  EXPECT_TRUE(refuses_header("\"a\":" + one("F32", "[3]", "[0,8]"), "12 bytes"));
  EXPECT_TRUE(refuses_header("\"a\":" + one("F32", "[-2,-1]", "[0,8]"), "a.shape"));
  EXPECT_TRUE(refuses_header("\"a\":" + one("F32", "[4294967296,4294967296]", "[0,0]"), "a.shape"));
  EXPECT_TRUE(refuses_header("\"a\":" + one("F32", "[2]", "[-8,0]"), "a.data_offsets"));
  EXPECT_TRUE(refuses_header("\"a\":" + one("F4", "[15]", "[0,8]"), "whole number of bytes"));
  EXPECT_TRUE(refuses_header("\"a\":" + first_half, "too long"));
  EXPECT_TRUE(
      refuses_header("\"a\":" + first_half + ",\"b\":" + first_half, "expected its data at"));
  EXPECT_TRUE(refuses_header("\"a\":" + first_half + ",\"a\":" + one("F32", "[1]", "[4,8]"),
                             "expected its data at"));
  EXPECT_TRUE(refuses_header("\"a\\n\":" + first_half, "printable"));
  EXPECT_TRUE(refuses_header("\"a\":7", "an object"));
}

TEST(Files, ADamagedByteGivesAnErrorOrValuesButNoCrash) {
  const std::string whole = safetensors({{"a", floats({2, 3})}, {"b", bytes({4}, {1})}});
  const Folder folder;
  std::mt19937 generator(1);
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string damaged = whole;
    damaged[generator() % damaged.size()] = static_cast<char>(generator());
    folder.write("model.safetensors", damaged);
    refused += refuses([&] { folder.read({"a", 1, 2, 3}); }, {}) ? 1 : 0;
  }
  EXPECT_GT(refused, 250);
}

TEST(Files, ShardsAreFoundThroughTheIndex) {
  const Folder folder;
  folder.write(kIndex, R"({"weight_map":{"a":"1.safetensors","b":"2.safetensors"}})");
  folder.write("1.safetensors",
               safetensors({{"a", floats({2}, {1, 2})}, {"none", floats({0, 4})}}));
  EXPECT_TRUE(refuses([&] { folder.open(); }, {"2.safetensors", "missing"}));
  folder.write("2.safetensors", safetensors({{"c", floats({1})}}));
  EXPECT_TRUE(refuses([&] { folder.open(); }, {"weight_map.b", "not in 2.safetensors"}));
  folder.write("2.safetensors", safetensors({{"b", floats({1, 2}, {3, 4})}}));
  EXPECT_EQ(folder.open().names(), (std::vector<std::string>{"a", "b", "none"}));
  EXPECT_EQ(folder.read({"b", 1, 1, 2}), (std::vector<float>{3, 4}));
  EXPECT_TRUE(refuses([&] { folder.read({"a", 1, 1, 3}); }, {"a: expected shape [3], found [2]"}));
  EXPECT_TRUE(refuses([&] { folder.read({"z", 1, 1, 3}); }, {"z", "has none"}));
}

TEST(Files, ShardsOutsideTheFolderAreRefused) {
  const Folder other("null", {{"a", floats({1})}});
  const std::string sibling = "../" + std::filesystem::path(other.path()).filename().string();
  for (const std::string& folder : {other.path(), sibling}) {
    EXPECT_TRUE(refuses_file(kIndex,
                             R"({"weight_map":{"a":")" + folder + R"(/model.safetensors"}})",
                             {"inside the model's folder"}));
  }
}

// The resident kilobytes of the mapping that holds the address.
int64_t resident_kilobytes(const void* address) {
  std::ifstream maps("/proc/self/smaps");
  bool inside = false;
  for (std::string word; maps >> word; std::getline(maps, word)) {
    if (const size_t dash = word.find('-'); dash != std::string::npos) {
      const auto at = reinterpret_cast<uintptr_t>(address);
      inside = std::stoull(word, nullptr, 16) <= at &&
               at < std::stoull(word.substr(dash + 1), nullptr, 16);
    } else if (inside && word == "Rss:") {
      maps >> word;
      return std::stoll(word);
    }
  }
  return -1;
}

TEST(Files, RowsAreViewsWhosePagesAreReleasedWithThem) {
  const Folder folder(R"({"quant_algo":"FP8"})",
                      {{"m.weight", e4m3({1024, 8192})}, {"m.weight_scale", floats({})}});
  const auto weights = folder.open().weights();
  const MatrixRef matrix{"m.weight", 1, 1024, 8192};
  const void* address = nullptr;
  {
    const Rows rows = weights->read(matrix, 0, 1024);
    address = rows.codes.data;
    EXPECT_GE(resident_kilobytes(address), 8192);
  }
  for (int64_t row = 0; row < 1024; row += 4) weights->read(matrix, row, 4);
  EXPECT_LT(resident_kilobytes(address), 256);
}

}  // namespace
}  // namespace nybble::matrices
