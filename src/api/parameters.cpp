#include "api/parameters.h"

#include <memory>
#include <utility>

#include "api/reports.h"
#include "core/error.h"
#include "formats/memory_source.h"
#include "formats/random_source.h"
#include "nybble/context.h"

namespace nybble {
namespace {

// The one array in a parameter's own source.
constexpr const char* kArrayName = "weight";

MatrixRef matrix_of(const Shape& shape, std::string name = kArrayName) {
  const size_t rank = shape.size();
  require(rank >= 1 && rank <= 3, "weight: expected 1 to 3 axes, found shape {}", to_string(shape));
  return {.name = std::move(name),
          .matrices = rank == 3 ? shape.front() : 1,
          .rows = rank >= 2 ? shape[rank - 2] : 1,
          .columns = shape.back()};
}

template <class Array>
std::shared_ptr<const WeightSource> source_of(const Array& array) {
  auto source = std::make_shared<MemorySource>();
  source->add(matrix_of(array.shape).name, array);
  return source;
}

}  // namespace

Parameter::Parameter(const Tensor& floats) {
  if (floats.data == nullptr || floats.count() == 0) return;
  source_ = source_of(to_host(floats));
  format_ = format_of(floats.dtype);
  shape_ = floats.shape;
}

Parameter::Parameter(const QuantizedTensor& values) {
  if (element_count(values.shape) == 0) return;
  source_ = source_of(values);
  format_ = values.format;
  shape_ = values.shape;
}

Parameter Parameter::random(Format format, Shape shape, uint64_t seed) {
  Parameter parameter;
  if (element_count(shape) == 0) return parameter;
  parameter.source_ = std::make_shared<RandomSource>(
      [format](const MatrixRef&) { return RandomSource::Storage{format}; }, seed);
  parameter.format_ = format;
  parameter.shape_ = std::move(shape);
  return parameter;
}

int64_t Parameter::matrix_bytes() const {
  if (!source_) return 0;
  const MatrixRef stored = matrix_of(shape_);
  return stored.rows * stored_row_bytes(source_->encoding(stored), stored.columns);
}

Tensor Parameter::matrix(int64_t index) const {
  const MatrixRef stored = matrix_of(shape_);
  require(index >= 0 && index < stored.matrices, "matrix: expected an index below {}, found {}",
          stored.matrices, index);
  const Rows rows = source_->read(stored, index * stored.rows, stored.rows);
  Tensor values = Tensor::empty(DType::f32, {stored.rows, stored.columns});
  for (int64_t row = 0; row < stored.rows; ++row) {
    decode_row(rows, row, values.as<float>() + row * stored.columns);
  }
  return values;
}

Weight ParameterSet::add(const std::string& name, const Parameter& parameter) {
  const std::string& first_name = names_.try_emplace(parameter.source().get(), name).first->second;
  by_name_.try_emplace(first_name, parameter);
  return whole_weight(*this, matrix_of(parameter.shape(), first_name));
}

Format ParameterSet::format(const MatrixRef& matrix) const {
  return by_name_.at(matrix.name).format();
}

Encoding ParameterSet::encoding(const MatrixRef& matrix) const {
  const Parameter& parameter = by_name_.at(matrix.name);
  return parameter.source()->encoding(matrix_of(parameter.shape()));
}

Rows ParameterSet::read(const MatrixRef& matrix, int64_t first_row, int64_t count) const {
  const Parameter& parameter = by_name_.at(matrix.name);
  return parameter.source()->read(matrix_of(parameter.shape()), first_row, count);
}

}  // namespace nybble
