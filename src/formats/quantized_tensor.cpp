// The public QuantizedTensor, and its view as Rows.

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <utility>

#include "core/error.h"
#include "formats/descriptor.h"
#include "formats/memory_source.h"
#include "formats/quantize.h"
#include "formats/shapes.h"
#include "nybble/format.h"

namespace nybble {
namespace {

// Rows that are handled at once, where a whole tensor would cost memory.
constexpr int64_t kPanelRows = kTileRows;

Shape with_last_axis(Shape shape, int64_t size) {
  if (!shape.empty()) shape.pop_back();
  shape.push_back(size);
  return shape;
}

Shape without_last_axes(Shape shape, size_t axes) {
  shape.resize(shape.size() - std::min(axes, shape.size()));
  return shape;
}

// The types and shapes of a tensor's parts, without data.
struct Parts {
  Tensor codes;
  Tensor scales;
};

Parts parts_of(Format format, const Shape& shape) {
  const MatrixRef matrix = as_matrices({}, shape);
  const Rows row{.encoding = encoding_of(format), .columns = matrix.columns};
  require(is_quantized(row.encoding), "format: expected a 4-bit or 8-bit format, found {}",
          to_string(format));
  const ScaleType scale = row.encoding.scale;
  Parts parts;
  parts.codes.dtype = format == Format::int8 ? DType::i8 : DType::u8;
  parts.codes.shape = with_last_axis(shape, row.row_bytes());
  parts.scales.dtype =
      scale == ScaleType::e4m3 || scale == ScaleType::e8m0 ? DType::u8 : DType::f32;
  Shape& scales = parts.scales.shape;
  if (format == Format::fp8_block) {
    scales = without_last_axes(shape, 2);
    scales.insert(scales.end(), {ceil_div(matrix.rows, kTileRows), 1, row.groups(), 1});
  } else if (scale != ScaleType::none) {
    scales = with_last_axis(shape, row.groups());
  } else if (format != Format::fp8) {
    scales = without_last_axes(shape, 1);
  }
  return parts;
}

// Any float type serves for f32, and either kind of byte for the other.
Tensor checked_part(const char* name, const Tensor& found, DType dtype, const Shape& shape) {
  require(found.device == DeviceKind::cpu, "{}: expected host memory, found GPU memory", name);
  const bool type_fits = is_float(dtype) ? is_float(found.dtype) : size_of(found.dtype) == 1;
  require(type_fits && same_extents(found.shape, shape), "{}: expected {} {}, found {} {}", name,
          to_string(dtype), to_string(shape), to_string(found.dtype), to_string(found.shape));
  return view_of(is_float(dtype) ? found.to(dtype) : found.contiguous(), 0, dtype, shape);
}

// A scale of the whole tensor may also be given for each matrix.
Tensor checked_tensor_scale(const char* name, const Tensor& found, const Shape& shape) {
  return checked_part(name, found, DType::f32,
                      found.count() == 1 ? Shape{} : without_last_axes(shape, 2));
}

// ModelOpt pads a short last block with codes, which are dropped here.
Tensor without_padding(Tensor codes, const Encoding& encoding, int64_t row_bytes) {
  const int64_t block_bytes = encoding.group * bits_per_code(encoding.element) / 8;
  if (block_bytes == 0 || codes.shape.empty() || codes.device != DeviceKind::cpu ||
      codes.shape.back() != round_up(row_bytes, block_bytes)) {
    return codes;
  }
  codes = codes.contiguous();
  codes.strides.assign(codes.shape.size(), 1);
  for (size_t axis = codes.shape.size() - 1; axis > 0; --axis) {
    codes.strides[axis - 1] = codes.strides[axis] * codes.shape[axis];
  }
  codes.shape.back() = row_bytes;
  return codes;
}

// Where the scales of a row's tiles start.
int64_t first_tile(const MatrixRef& matrix, int64_t row, int64_t groups) {
  const int64_t bands = ceil_div(matrix.rows, kTileRows);
  return (row / matrix.rows * bands + row % matrix.rows / kTileRows) * groups;
}

// The inverse of to_rows.
void store_rows(const Rows& rows, int64_t first_row, const MatrixRef& matrix, Format format,
                const Parts& parts) {
  std::memcpy(parts.codes.as<std::byte>() + first_row * rows.row_bytes(), rows.codes.data,
              rows.codes.bytes());
  if (format == Format::fp8_block) {
    std::copy_n(rows.scales.as<float>(), rows.groups(),
                parts.scales.as<float>() + first_tile(matrix, first_row, rows.groups()));
  } else if (format != Format::fp8) {
    const Tensor& scales = rows.encoding.group == 0 ? rows.row_scales : rows.scales;
    std::memcpy(parts.scales.as<std::byte>() + first_row * (scales.bytes() / rows.rows),
                scales.data, scales.bytes());
  }
}

// Calls f(first row, count) on all cores, for panels that do not cross a matrix's end.
template <class F>
void for_each_panel(const MatrixRef& matrix, const F& f) {
  if (matrix.columns == 0) return;
  const int64_t panels = ceil_div(matrix.rows, kPanelRows);
  const bool is_large = matrix.matrices * matrix.rows * matrix.columns > 1 << 20;
  std::exception_ptr error;
#pragma omp parallel for schedule(dynamic) if (is_large)
  for (int64_t i = 0; i < matrix.matrices * panels; ++i) {
    const int64_t row = i % panels * kPanelRows;
    try {
      f(i / panels * matrix.rows + row, std::min(kPanelRows, matrix.rows - row));
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

MatrixRef flattened(MatrixRef matrix) {
  matrix.rows *= std::exchange(matrix.matrices, 1);
  return matrix;
}

}  // namespace

QuantizedTensor::QuantizedTensor(Format format, Shape shape, Tensor codes, Tensor scales,
                                 std::optional<Tensor> global_scale)
    : format(format), shape(std::move(shape)), scales(std::move(scales)) {
  element_count(this->shape);
  const Parts parts = parts_of(format, this->shape);
  this->codes = checked_part(
      "codes", without_padding(std::move(codes), encoding_of(format), parts.codes.shape.back()),
      parts.codes.dtype, parts.codes.shape);
  this->scales = format == Format::fp8
                     ? checked_tensor_scale("scales", this->scales, this->shape)
                     : checked_part("scales", this->scales, parts.scales.dtype, parts.scales.shape);
  require(global_scale.has_value() == (format == Format::nvfp4),
          "global_scale: expected {} for {}, found {}", global_scale ? "none" : "one",
          to_string(format), global_scale ? "one" : "none");
  if (global_scale) {
    this->global_scale = checked_tensor_scale("global_scale", *global_scale, this->shape);
  }
  for_each_panel(flattened(as_matrices({}, this->shape)), [&](int64_t first_row, int64_t count) {
    check_scales(to_rows(*this, first_row, count), "quantized tensor");
  });
}

Tensor QuantizedTensor::dequantize() const {
  Tensor result = Tensor::empty(DType::f32, shape);
  for_each_panel(flattened(as_matrices({}, shape)), [&](int64_t first_row, int64_t count) {
    const Rows rows = to_rows(*this, first_row, count);
    for (int64_t i = 0; i < count; ++i) {
      decode_row(rows, i, result.as<float>() + (first_row + i) * rows.columns);
    }
  });
  return result;
}

Rows to_rows(const QuantizedTensor& x, int64_t first_row, int64_t count) {
  const MatrixRef matrix = as_matrices({}, x.shape);
  require(first_row >= 0 && count >= 0 && first_row + count <= matrix.matrices * matrix.rows,
          "cannot read {} rows from row {} of shape {}", count, first_row, to_string(x.shape));
  Rows rows{.encoding = encoding_of(x.format), .rows = count, .columns = matrix.columns};
  const int64_t groups = rows.groups();
  rows.codes = view_of(x.codes, first_row * rows.row_bytes(), DType::u8, {count, rows.row_bytes()});
  if (x.format == Format::fp8_block) {
    rows.scales = Tensor::empty(DType::f32, {count, groups});
    for (int64_t i = 0; i < count; ++i) {
      std::copy_n(x.scales.as<float>() + first_tile(matrix, first_row + i, groups), groups,
                  rows.scales.as<float>() + i * groups);
    }
  } else if (rows.encoding.group != 0) {
    rows.scales = view_of(x.scales, first_row * groups, x.scales.dtype, {count, groups});
  }

  rows.row_scales = Tensor::empty(DType::f32, {count});
  std::fill_n(rows.row_scales.as<float>(), count, 1.0F);
  if (x.global_scale || rows.encoding.group == 0) {
    const Tensor& scales = x.global_scale ? *x.global_scale : x.scales;
    const int64_t rows_per_scale =
        matrix.matrices * matrix.rows / std::max<int64_t>(scales.count(), 1);
    for (int64_t i = 0; i < count; ++i) {
      rows.row_scales.as<float>()[i] = scales.as<float>()[(first_row + i) / rows_per_scale];
    }
  }
  return rows;
}

QuantizedTensor quantize(const Tensor& x, Format format) {
  Parts parts = parts_of(format, x.shape);
  // Only tiles stop at a matrix's edge; a tensor's scale spans all of them.
  MatrixRef matrix = as_matrices("the array", x.shape);
  if (format != Format::fp8_block) matrix = flattened(matrix);
  const auto source = std::make_shared<MemorySource>();
  source->add(matrix.name, x);
  Weight weight = whole_weight(*source, matrix);
  weight.format = format;
  weight.encoding = encoding_of(format);

  parts.codes = Tensor::empty(parts.codes.dtype, parts.codes.shape);
  parts.scales = Tensor::zeros(parts.scales.dtype, parts.scales.shape);
  Tensor tensor_scale = Tensor::empty(DType::f32, {});
  *tensor_scale.as<float>() = 1;
  const WeightReader reader(source);
  for_each_panel(matrix, [&](int64_t first_row, int64_t count) {
    const Rows rows = reader.read(weight, first_row, count);
    store_rows(rows, first_row, matrix, format, parts);
    if (first_row == 0) *tensor_scale.as<float>() = *rows.row_scales.as<float>();
  });
  return {format, x.shape, parts.codes, format == Format::fp8 ? tensor_scale : parts.scales,
          format == Format::nvfp4 ? std::optional(tensor_scale) : std::nullopt};
}

}  // namespace nybble
