#include "formats/weight.h"

#include <atomic>
#include <memory>
#include <thread>

#include "formats/memory_source.h"
#include "formats/random_source.h"
#include "support/matrices.h"

namespace nybble::matrices {
namespace {

Weight converted(Weight weight, Format format) {
  weight.format = format;
  weight.encoding = encoding_of(format);
  return weight;
}

std::vector<float> read_all(const std::shared_ptr<const WeightSource>& source,
                            const Weight& weight) {
  return values_of(WeightReader(source).read(weight, 0, weight.matrices * weight.rows));
}

// What the slice selects from a dense array.
void append_slice(const Tensor& dense, const WeightSlice& slice, int64_t columns,
                  std::vector<float>& to) {
  for (int64_t i = 0; i < slice.rows; ++i) {
    const float* row =
        dense.as<float>() + (slice.first_row + i * slice.row_step) * dense.shape.back();
    to.insert(to.end(), row + slice.first_column, row + slice.first_column + columns);
  }
}

class ReadWeight : public ::testing::TestWithParam<Format> {};

INSTANTIATE_TEST_SUITE_P(Formats, ReadWeight, ::testing::ValuesIn(kQuantizedFormats));

TEST_P(ReadWeight, JoinedSlicesKeepTheScalesOfTheirWholeMatrix) {
  const Tensor a = gaussian({300, 290}, 1, DType::bf16);
  const Tensor b = gaussian({20, 290}, 2, DType::bf16);
  b.as<uint16_t>()[0] = 0x4300;  // 128, outside the slice, which sets b's scales apart from a's.
  const auto source = std::make_shared<MemorySource>();
  Weight weight = converted(source->add("a", a), GetParam());
  const MatrixRef first = weight.slices[0].matrix;
  const MatrixRef second = source->add("b", quantize(b, GetParam())).slices[0].matrix;
  weight.slices = {{first, 101, 90, 2, 128}, {second, 3, 10, 1, 0}};
  weight.rows = 100;
  weight.columns = 151;

  std::vector<float> expected;
  append_slice(quantize(a, GetParam()).dequantize(), weight.slices[0], 151, expected);
  append_slice(quantize(b, GetParam()).dequantize(), weight.slices[1], 151, expected);
  EXPECT_EQ(read_all(source, weight), expected);
  expected.erase(expected.begin(), expected.begin() + 87L * 151);
  EXPECT_EQ(values_of(WeightReader(source).read(weight, 87, 13)), expected);
}

TEST_P(ReadWeight, WidensToFloats) {
  const QuantizedTensor q = quantize(gaussian({2, 5, 70}), GetParam());
  const auto source = std::make_shared<MemorySource>();
  const Weight weight = source->add("w", q);
  EXPECT_EQ(read_all(source, converted(weight, Format::fp32)), values_of(q.dequantize()));
  EXPECT_EQ(read_all(source, converted(weight, Format::bf16)),
            values_of(q.dequantize().to(DType::bf16)));
}

TEST_P(ReadWeight, ThreadsThatQuantizePanelsReadEachRowAtMostTwice) {
  struct Counting final : WeightSource {
    Format format(const MatrixRef& m) const override { return source.format(m); }
    Encoding encoding(const MatrixRef& m) const override { return source.encoding(m); }
    Rows read(const MatrixRef& m, int64_t first_row, int64_t count) const override {
      EXPECT_LE(count, 128);
      rows_read += count;
      return source.read(m, first_row, count);
    }
    MemorySource source;
    mutable std::atomic<int64_t> rows_read = 0;
  };
  const auto counting = std::make_shared<Counting>();
  const Tensor x = gaussian({960, 64});
  const Weight weight = converted(counting->source.add("w", x), GetParam());
  const WeightReader reader(counting);
  Rows found = Rows::zeros(weight.encoding, 960, 64);
  {
    std::array<std::jthread, 4> threads;
    for (int64_t t = 0; t < 4; ++t) {
      threads.at(t) = std::jthread([&, t] {
        for (int64_t row = t * 24; row < 960; row += 96) {
          copy_rows(reader.read(weight, row, 24), 0, 24, found, row);
        }
      });
    }
  }
  EXPECT_EQ(values_of(found), values_of(quantize(x, GetParam()).dequantize()));
  EXPECT_LE(counting->rows_read, 2 * 960);
}

TEST(WeightReader, ReadsStoredRowsWithoutACopy) {
  const Tensor x = gaussian({8, 32});
  const auto source = std::make_shared<MemorySource>();
  const Weight weight = source->add("w", x);
  EXPECT_EQ(WeightReader(source).read(weight, 2, 3).codes.data, x.as<float>() + 64);
}

TEST(WeightReader, RefusesSlicesThatDoNotFit) {
  const auto source = std::make_shared<MemorySource>();
  Weight weight = source->add("w", quantize(gaussian({8, 64}), Format::nvfp4));
  EXPECT_TRUE(refuses([&] { WeightReader(source).read(weight, 4, 5); }, {"w", "row 8"}));
  weight.columns = 16;
  weight.slices[0].first_column = 8;
  EXPECT_TRUE(refuses([&] { read_all(source, weight); }, {"w", "multiple of 16"}));
  weight.slices[0].row_step = 2;
  EXPECT_TRUE(refuses([&] { read_all(source, weight); }, {"w", "below 8"}));
}

TEST(MemorySource, TransposesFloatsAndLiesOverAnotherSource) {
  const std::array<float, 12> stored{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const auto below = std::make_shared<MemorySource>();
  below->add("stack", Tensor::borrow(DType::f32, {2, 3, 2}, stored.data()));
  below->add("hidden", gaussian({4}));
  MemorySource above(below);
  above.add("hidden", gaussian({4}, 1, DType::f16));
  EXPECT_EQ(values_of(above.read({"stack", 2, 2, 3, true}, 1, 2)),
            (std::vector<float>{1, 3, 5, 6, 8, 10}));
  EXPECT_EQ(above.format({"hidden", 1, 1, 4}), Format::fp16);
  EXPECT_TRUE(refuses([&] { above.format({"hidden", 1, 1, 5}); }, {"hidden", "[5]", "[4]"}));
  EXPECT_TRUE(refuses([&] { above.format({"absent"}); }, {"absent"}));
}

RandomSource random_source(const RandomSource::Storage& storage, uint64_t seed = 0) {
  return RandomSource([=](const MatrixRef&) { return storage; }, seed);
}

TEST(RandomSource, MatricesHaveZeroMeanAndKeepMagnitudes) {
  std::vector<RandomSource::Storage> storages{
      {Format::fp32},
      {Format::fp16},
      {Format::bf16},
      {Format::int4, {Element::int4, ScaleType::f32, 32, true}}};
  for (const Format format : kQuantizedFormats) storages.push_back({format});
  for (const auto& storage : storages) {
    const Rows rows = random_source(storage).read({"w", 1, 200, 1001}, 0, 200);
    check_codes(rows, "w");
    check_scales(rows, "w");
    double sum = 0;
    double squares = 0;
    for (const float x : values_of(rows)) {
      sum += x;
      squares += x * x;
    }
    EXPECT_NEAR(squares / 200, 1, 0.15) << to_string(storage.encoding);
    EXPECT_NEAR(sum / std::sqrt(200), 0, 5) << to_string(storage.encoding);
  }
}

TEST(RandomSource, ValuesDependOnSeedNameAndPlaceAlone) {
  const RandomSource source = random_source({Format::nvfp4});
  const MatrixRef matrix{"a", 1, 4, 64};
  const std::vector<float> row = values_of(source.read(matrix, 3, 1));
  const std::vector<float> all = values_of(source.read(matrix, 0, 4));
  EXPECT_EQ(row, std::vector<float>(all.end() - 64, all.end()));
  EXPECT_NE(row, values_of(source.read(matrix, 2, 1)));
  EXPECT_NE(row, values_of(source.read({"b", 1, 4, 64}, 3, 1)));
  EXPECT_NE(row, values_of(random_source({Format::nvfp4}, 1).read(matrix, 3, 1)));
}

TEST(RandomSource, GainsAreOneAndBiasesSmall) {
  const RandomSource source = random_source({Format::bf16});
  EXPECT_EQ(values_of(source.read({"norm.weight", 1, 1, 3}, 0, 1)), (std::vector<float>{1, 1, 1}));
  for (const float x : values_of(source.read({"q.bias", 1, 1, 8}, 0, 1)))
    EXPECT_LT(std::abs(x), 0.1);
}

}  // namespace
}  // namespace nybble::matrices
