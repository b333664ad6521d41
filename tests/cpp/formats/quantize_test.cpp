#include "formats/quantize.h"

#include "formats/shapes.h"
#include "support/matrices.h"
#include "support/quantize_rows.h"

namespace nybble::matrices {
namespace {

class Quantize : public ::testing::TestWithParam<Format> {
 protected:
  static std::vector<float> round_trip(const Tensor& x) {
    return values_of(quantize(x, GetParam()).dequantize());
  }
  static double error_bound() {
    return bits_per_code(encoding_of(GetParam()).element) == 4 ? 0.13 : 0.03;
  }
};

INSTANTIATE_TEST_SUITE_P(Formats, Quantize, ::testing::ValuesIn(kQuantizedFormats));

TEST_P(Quantize, NamesRoundTrip) { EXPECT_EQ(parse_format(to_string(GetParam())), GetParam()); }

TEST_P(Quantize, StaysNearTheInputAtAnyRank) {
  for (const Shape& shape : {Shape{1001}, {300, 257}, {3, 130, 33}, {5, 3, 2, 16, 14}}) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      const Tensor x = gaussian(shape, 1, dtype);
      EXPECT_EQ(quantize(x, GetParam()).dequantize().shape, shape);
      EXPECT_LT(relative_error(round_trip(x), values_of(x)), error_bound()) << to_string(shape);
    }
  }
}

TEST_P(Quantize, TakesScalarsAndEmptyArrays) {
  for (const Shape& shape : {Shape{}, {0}, {0, 16}, {4, 0}, {0, 3, 16}}) {
    EXPECT_EQ(quantize(gaussian(shape), GetParam()).dequantize().shape, shape);
  }
}

TEST_P(Quantize, LeadingAxesAreRowsExceptThatTilesStayInTheirMatrix) {
  const Tensor x = gaussian({3, 2, 16, 48});
  const bool has_tiles = GetParam() == Format::fp8_block;
  const int64_t rows = has_tiles ? 16 : 96;
  std::vector<float> expected;
  for (int64_t row = 0; row < 96; row += rows) {
    const std::vector<float> part = round_trip(view_of(x, row * 48, x.dtype, {rows, 48}));
    expected.insert(expected.end(), part.begin(), part.end());
  }
  EXPECT_EQ(round_trip(x), expected);
}

TEST_P(Quantize, AShortTailIsAZeroPaddedBlock) {
  Tensor padded = gaussian({5, 256});
  for (int64_t row = 0; row < 5; ++row) std::fill_n(padded.as<float>() + row * 256 + 141, 115, 0);
  Tensor expected = quantize(padded, GetParam()).dequantize();
  for (Tensor* x : {&padded, &expected}) {
    x->shape = {5, 141};
    x->strides = {256, 1};
  }
  EXPECT_EQ(round_trip(padded), values_of(expected));
}

TEST_P(Quantize, FollowsNegativeAndTransposedStrides) {
  Tensor x = view_of(gaussian({40, 6}), 5, DType::f32, {6, 40});
  x.strides = {-1, 6};
  EXPECT_EQ(round_trip(x), round_trip(x.contiguous()));
}

TEST_P(Quantize, ZerosAndTinyValuesGiveFiniteScales) {
  const Tensor x = Tensor::zeros(DType::f32, {2, 256});
  EXPECT_EQ(round_trip(x), values_of(x));
  x.as<float>()[3] = 1e-44F;
  for (const float value : round_trip(x)) ASSERT_LT(std::abs(value), 1e-37F);
}

TEST_P(Quantize, ABlockOfZerosAmongSmallWeightsDecodesToZeros) {
  const Tensor x = Tensor::zeros(DType::f32, {1, 64});
  std::fill_n(x.as<float>() + 16, 48, 0.02F);
  const std::vector<float> found = round_trip(x);
  EXPECT_EQ(std::count(found.begin(), found.begin() + 16, 0.0F), 16);
  EXPECT_GT(found[16], 0);
}

TEST_P(Quantize, RefusesNaNAndInfinity) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const Tensor x = gaussian({200, 150});
    x.as<float>()[x.count() - 1] = bad;
    EXPECT_TRUE(refuses([&] { quantize(x, GetParam()); }, {"NaN or infinity"}));
  }
}

TEST_P(Quantize, TheQuantizeOpOnARowIsARoundTrip) {
  const Tensor x = gaussian({141});
  std::vector<float> row = values_of(x);
  fake_quantize_row(GetParam(), row, 0);
  EXPECT_EQ(row, round_trip(x));
}

TEST_P(Quantize, PartsAreCheckedAgainstTheShape) {
  const QuantizedTensor q = quantize(gaussian({4, 256}), GetParam());
  const auto build = [&](const Shape& shape, const Tensor& scales) {
    return QuantizedTensor(q.format, shape, q.codes, scales, q.global_scale);
  };
  EXPECT_EQ(values_of(build(q.shape, q.scales).dequantize()), values_of(q.dequantize()));
  EXPECT_TRUE(refuses([&] { build({5, 256}, q.scales); }, {"codes", "[5, "}));
  EXPECT_TRUE(
      refuses([&] { build(q.shape, Tensor::zeros(q.scales.dtype, {7})); }, {"scales", "[7]"}));
  std::fill_n(q.scales.as<uint8_t>(), q.scales.bytes(), 0xFF);
  EXPECT_TRUE(refuses([&] { build(q.shape, q.scales); }, {"NaN"}));
}

TEST(QuantizeOpRow, AStaticMaximumClipsAndNaNSurvives) {
  for (const Format format : {Format::nvfp4, Format::fp8, Format::int8}) {
    std::vector<float> row{100, NAN};
    fake_quantize_row(format, row, 2);
    EXPECT_FLOAT_EQ(row[0], 2);
    EXPECT_TRUE(std::isnan(row[1]));
  }
}

TEST(QuantizedTensor, TakesPaddedCodesAndAGlobalScalePerMatrix) {
  const Tensor codes = Tensor::empty(DType::u8, {2, 1, 8});
  std::fill_n(codes.as<uint8_t>(), 16, 0xF2);       // 1, -6
  const std::array<uint8_t, 2> scales{0x38, 0x40};  // 1, 2
  const std::array<float, 2> globals{1, 10};
  const QuantizedTensor q(Format::nvfp4, {2, 1, 3}, codes,
                          Tensor::borrow(DType::u8, {2, 1, 1}, scales.data()),
                          Tensor::borrow(DType::f32, {2}, globals.data()));
  EXPECT_EQ(values_of(q.dequantize()), (std::vector<float>{1, -6, 1, 20, -120, 20}));
  EXPECT_TRUE(
      refuses([&] { QuantizedTensor(q.format, q.shape, q.codes, q.scales); }, {"global_scale"}));
}

TEST(QuantizedTensor, RefusesWhatItCannotQuantize) {
  EXPECT_TRUE(refuses([] { quantize(gaussian({4}), Format::bf16); }, {"bf16"}));
  EXPECT_TRUE(refuses([] { quantize(Tensor::zeros(DType::i32, {4}), Format::fp8); }, {"int32"}));
  EXPECT_TRUE(refuses([] { parse_format("q4_k"); }, {"nvfp4", "q4_k"}));
}

TEST(QuantizeRows, ZeroPointsFitValuesOfOneSign) {
  const Tensor x = gaussian({9, 75});
  for (int64_t i = 0; i < x.count(); ++i) x.as<float>()[i] = std::abs(x.as<float>()[i]);
  for (const Element element : {Element::int4, Element::int8}) {
    const auto error = [&](bool zero_points) {
      const Rows rows = quantize_rows(x, {element, ScaleType::f32, 32, zero_points});
      return relative_error(values_of(rows), values_of(x));
    };
    EXPECT_LT(error(false), element == Element::int4 ? 0.13 : 0.01);
    EXPECT_LT(error(true), 0.6 * error(false));
  }
}

}  // namespace
}  // namespace nybble::matrices
