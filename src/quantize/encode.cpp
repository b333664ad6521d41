#include "quantize/encode.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/error.h"
#include "core/parallel.h"
#include "formats/row_encoder.h"

namespace nybble::quantizer {
namespace {

constexpr const char* kNotFinite = "{}: expected finite weights, found NaN or infinity";

Rows read_band(const WeightReader& reader, const Weight& weight, int64_t band) {
  const int64_t first = band * kTileRows;
  return reader.read(weight, first, std::min<int64_t>(kTileRows, weight.rows - first));
}

Rows round_to_nearest(const ScaleRule& rule, const Matrix& band, float tensor_amax) {
  const ScaleScope scope = describe(rule.format).scope;
  Rows result = Rows::empty(rule.encoding(), band.rows(), band.columns());
  std::vector<float> shared;
  if (scope == ScaleScope::tensor) shared = {tensor_amax};
  if (scope == ScaleScope::tile) {
    shared.resize(result.groups());
    for (int64_t i = 0; i < band.rows(); ++i) raise_maxima(band.row(i), rule.group, shared.data());
  }
  RowEncoder encoder(rule, band.columns());
  for (int64_t i = 0; i < band.rows(); ++i) {
    require(encoder.encode(band.row(i), shared, result, i), kNotFinite, "a matrix");
  }
  return result;
}

}  // namespace

float finite_amax(const Rows& rows, std::string_view name) {
  float amax = 0;
  std::vector<float> values(rows.columns);
  for (int64_t row = 0; row < rows.rows; ++row) {
    decode_row(rows, row, values.data());
    raise_maxima(values, rows.columns, &amax);
  }
  require(std::isfinite(amax), kNotFinite, name);
  return amax;
}

float MatrixEncoder::tensor_amax(const Weight& weight) const {
  if (describe(rule.format).scope != ScaleScope::tensor) return 0;
  std::vector<float> maxima(ceil_div(weight.rows, kTileRows));
  parallel_for(std::ssize(maxima), threads, [&](int64_t band) {
    maxima[band] = finite_amax(read_band(reader, weight, band), weight.name);
  });
  return std::ranges::max(maxima);
}

EncodedMatrix MatrixEncoder::encode(const Weight& weight, float tensor_amax,
                                    const Compensator* compensator) const {
  Rows result = Rows::empty(rule.encoding(), weight.rows, weight.columns);
  std::vector<double> errors(ceil_div(weight.rows, kTileRows));
  std::vector<double> norms(errors.size());
  parallel_for(std::ssize(errors), threads, [&](int64_t index) {
    const Matrix band(read_band(reader, weight, index));
    require(std::isfinite(band.amax()), kNotFinite, weight.name);
    const Rows rows = compensator != nullptr ? compensator->encode(band, tensor_amax)
                                             : round_to_nearest(rule, band, tensor_amax);
    copy_rows(rows, 0, rows.rows, result, index * kTileRows);
    std::vector<float> decoded(weight.columns);
    for (int64_t row = 0; row < rows.rows; ++row) {
      decode_row(rows, row, decoded.data());
      const float* values = band[row];
      float error = 0;
      float norm = 0;
#pragma omp simd reduction(+ : error, norm)
      for (int64_t i = 0; i < weight.columns; ++i) {
        error += (values[i] - decoded[i]) * (values[i] - decoded[i]);
        norm += values[i] * values[i];
      }
      errors[index] += error;
      norms[index] += norm;
    }
  });
  return {result, std::reduce(errors.begin(), errors.end()),
          std::reduce(norms.begin(), norms.end())};
}

}  // namespace nybble::quantizer
