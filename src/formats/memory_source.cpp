#include "formats/memory_source.h"

#include <utility>

#include "core/error.h"
#include "formats/quantize.h"
#include "formats/shapes.h"

namespace nybble {
namespace {

// Row `row` of a stack stored as [matrices, columns, rows].
Tensor transposed_row(const Tensor& x, const MatrixRef& matrix, int64_t row) {
  const int64_t offset = row / matrix.rows * matrix.rows * matrix.columns + row % matrix.rows;
  Tensor view = view_of(x, offset, x.dtype, {matrix.columns});
  view.strides = {matrix.rows};
  return view.contiguous();
}

}  // namespace

MemorySource::MemorySource(std::shared_ptr<const WeightSource> fallback)
    : fallback_(std::move(fallback)) {}

Weight MemorySource::add(const std::string& name, const Tensor& floats) {
  require(is_float(floats.dtype), "{}: expected float32, float16 or bfloat16, found {}", name,
          to_string(floats.dtype));
  require(floats.device == DeviceKind::cpu, "{}: expected host memory, found GPU memory", name);
  return insert(name, floats.shape, floats.contiguous());
}

Weight MemorySource::add(const std::string& name, const QuantizedTensor& quantized) {
  return insert(name, quantized.shape, quantized);
}

Weight MemorySource::insert(const std::string& name, const Shape& shape, Array array) {
  arrays_.insert_or_assign(name, std::move(array));
  return whole_weight(*this, as_matrices(name, shape));
}

const MemorySource::Array* MemorySource::find(const MatrixRef& matrix) const {
  const auto entry = arrays_.find(matrix.name);
  if (entry == arrays_.end()) {
    require(fallback_ != nullptr, "{}: no such weight", matrix.name);
    return nullptr;
  }
  const Array& array = entry->second;
  require(!matrix.transposed || std::holds_alternative<Tensor>(array),
          "{}: a quantized array cannot be transposed", matrix.name);
  const Shape shape = std::visit([](const auto& x) { return x.shape; }, array);
  const Shape expected = stored_shape(matrix);
  require(element_count(shape) == element_count(expected) &&
              as_matrices({}, shape).columns == expected.back(),
          "{}: expected shape {}, found {}", matrix.name, to_string(expected), to_string(shape));
  return &array;
}

Format MemorySource::format(const MatrixRef& matrix) const {
  const Array* array = find(matrix);
  if (array == nullptr) return fallback_->format(matrix);
  const auto* floats = std::get_if<Tensor>(array);
  return floats != nullptr ? format_of(floats->dtype) : std::get<QuantizedTensor>(*array).format;
}

Encoding MemorySource::encoding(const MatrixRef& matrix) const {
  return find(matrix) == nullptr ? fallback_->encoding(matrix) : encoding_of(format(matrix));
}

Rows MemorySource::read(const MatrixRef& matrix, int64_t first_row, int64_t count) const {
  const Array* array = find(matrix);
  if (array == nullptr) return fallback_->read(matrix, first_row, count);
  if (const auto* quantized = std::get_if<QuantizedTensor>(array)) {
    Rows rows = to_rows(*quantized, first_row, count);
    check_codes(rows, matrix.name);
    return rows;
  }
  const auto& floats = std::get<Tensor>(*array);
  if (!matrix.transposed) return to_rows(floats, first_row, count);
  Rows rows = Rows::empty(encoding(matrix), count, matrix.columns);
  for (int64_t i = 0; i < count; ++i) {
    copy_rows(to_rows(transposed_row(floats, matrix, first_row + i), 0, 1), 0, 1, rows, i);
  }
  return rows;
}

}  // namespace nybble
