#include "models/centred_gains.h"

#include <span>
#include <string_view>
#include <utility>

namespace nybble::models {
namespace {

constexpr std::string_view kSuffix = " + 1";

bool is_sum(const MatrixRef& matrix) { return matrix.name.ends_with(kSuffix); }

MatrixRef as_stored(MatrixRef matrix) {
  if (is_sum(matrix)) matrix.name.resize(matrix.name.size() - kSuffix.size());
  return matrix;
}

class CentredGains final : public WeightSource {
 public:
  explicit CentredGains(std::shared_ptr<const WeightSource> source) : source_(std::move(source)) {}

  Format format(const MatrixRef& matrix) const override {
    const Format stored = source_->format(as_stored(matrix));
    return is_sum(matrix) ? Format::fp32 : stored;
  }

  Encoding encoding(const MatrixRef& matrix) const override {
    return is_sum(matrix) ? encoding_of(format(matrix)) : source_->encoding(matrix);
  }

  Rows read(const MatrixRef& matrix, int64_t first_row, int64_t count) const override {
    Rows stored = source_->read(as_stored(matrix), first_row, count);
    if (!is_sum(matrix)) return stored;
    Rows sums = Rows::empty(encoding_of(Format::fp32), count, matrix.columns);
    for (int64_t row = 0; row < count; ++row) {
      const std::span values(sums.codes.as<float>() + row * matrix.columns, matrix.columns);
      decode_row(stored, row, values.data());
      for (float& value : values) value += 1;
    }
    return sums;
  }

 private:
  std::shared_ptr<const WeightSource> source_;
};

}  // namespace

MatrixRef plus_one(MatrixRef stored) {
  stored.name += kSuffix;
  return stored;
}

std::shared_ptr<const WeightSource> with_centred_gains(std::shared_ptr<const WeightSource> source) {
  return std::make_shared<CentredGains>(std::move(source));
}

}  // namespace nybble::models
