#include "checkpoint/dialect_writer.h"

#include <array>

#include "checkpoint/dialect.h"
#include "core/error.h"
#include "formats/descriptor.h"
#include "formats/shapes.h"

namespace nybble {
namespace {

DType dtype_named(const std::string& name) {
  if (name == "F32") return DType::f32;
  return name == "F16" ? DType::f16 : DType::bf16;
}

// A new u8 matrix with at(row, column) in each place.
Tensor bytes_from(int64_t rows, int64_t columns, const auto& at) {
  const Tensor result = Tensor::empty(DType::u8, {rows, columns});
  auto* to = result.as<uint8_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) *to++ = at(row, column);
  }
  return result;
}

Tensor transposed(const Tensor& bytes) {
  return bytes_from(bytes.shape[1], bytes.shape[0], [&](int64_t row, int64_t column) {
    return bytes.as<uint8_t>()[column * bytes.shape[1] + row];
  });
}

Tensor packed_codes(const Rows& rows, Packing packing) {
  const int64_t width = rows.row_bytes();
  const auto* codes = rows.codes.as<uint8_t>();
  switch (packing) {
    case Packing::transposed:
      return transposed(rows.codes);
    case Packing::offset_rows: {
      const uint8_t sign_bits = rows.encoding.element == Element::int4 ? 0x88 : 0x80;
      return bytes_from(rows.rows, round_up(width, 4), [=](int64_t row, int64_t i) {
        return i < width ? codes[row * width + i] ^ sign_bits : 0;
      });
    }
    case Packing::row_pairs:
      return bytes_from(rows.rows / 2, rows.columns, [=](int64_t pair, int64_t column) {
        const uint8_t* even = codes + 2 * pair * width + column / 2;
        const int64_t shift = column % 2 * 4;
        return (even[0] >> shift & 0xF) | (even[width] >> shift & 0xF) << 4;
      });
    default:
      return rows.codes;
  }
}

Tensor packed_scales(const MatrixLayout& layout, const Rows& rows) {
  Tensor scales = rows.encoding.group == 0 ? rows.row_scales : rows.scales;
  if (scales.dtype == DType::u8) {
    return layout.packing == Packing::transposed ? transposed(scales) : scales;
  }
  if (const int64_t tile = layout.scheme.tile_rows; tile > 1) {  // Each row repeats its tile's.
    scales.shape = {ceil_div(rows.rows, tile), rows.groups()};
    scales.strides = {tile * rows.groups(), 1};
  }
  return scales.contiguous().to(dtype_named(layout.scales->dtype));
}

// A `weights` or `input_activations` entry.
std::string describe_arguments(const Scheme& scheme, bool is_input) {
  const Format format = is_input ? *scheme.input : scheme.format;
  const Encoding encoding = encoding_of(format);
  const char* dynamic = is_input && !scheme.static_input ? "true" : "false";
  std::string strategy = text(R"("group", "group_size": {})", scheme.tile_columns);
  if (format == Format::nvfp4) {
    strategy = R"("tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn")";
    if (is_input) dynamic = R"("local")";
  } else if (encoding.scale == ScaleType::e8m0) {
    strategy += R"(, "scale_dtype": "torch.uint8")";
  } else if (format == Format::fp8) {
    strategy = R"("tensor")";
  } else if (encoding.group == 0) {
    strategy = is_input ? R"("token")" : R"("channel")";
  } else if (format == Format::fp8_block && !is_input) {
    strategy =
        text(R"("block", "block_structure": [{}, {}])", scheme.tile_rows, scheme.tile_columns);
  }
  const bool is_integer = encoding.element == Element::int4 || encoding.element == Element::int8;
  return text(
      R"({{"num_bits": {}, "type": "{}", "symmetric": true, "dynamic": {}, "strategy": {}}})",
      bits_per_code(encoding.element), is_integer ? "int" : "float", dynamic, strategy);
}

}  // namespace

std::vector<TensorSpec> MatrixLayout::tensors() const {
  std::vector<TensorSpec> all{codes};
  for (const auto* part : {&scales, &tensor_scale, &input_scale, &shape}) {
    if (*part) all.push_back(**part);
  }
  return all;
}

void MatrixLayout::write(const ShardWriter& shards, int64_t index, const Rows& rows) const {
  const auto write_part = [&](const TensorSpec& tensor, const Tensor& data) {
    shards.write(tensor.name, index * data.bytes(), data);
  };
  write_part(codes, packed_codes(rows, packing));
  if (scales) write_part(*scales, packed_scales(*this, rows));
  if (index != 0) return;
  const float whole = *rows.row_scales.as<float>();
  if (tensor_scale) write_scalar(shards, *tensor_scale, divides ? 1 / whole : whole);
  const std::array sizes{rows.rows, rows.columns};
  if (shape) write_part(*shape, Tensor::borrow(DType::i64, {2}, sizes.data()));
}

void MatrixLayout::write_input_scale(const ShardWriter& shards, float amax) const {
  if (!input_scale) return;
  const float scale = amax / largest_scaled_code(*scheme.input);
  write_scalar(shards, *input_scale, divides ? 1 / scale : scale);
}

MatrixLayout plain_layout(const MatrixRef& matrix, const Scheme& scheme, DType scale_dtype) {
  const auto shape = [&](int64_t rows, int64_t columns) {
    if (matrix.transposed) return Shape{matrix.matrices, columns, rows};
    return Shape{rows, columns};
  };
  const Rows row{.encoding = scheme.encoding(), .columns = matrix.columns};
  MatrixLayout layout{.matrix = matrix,
                      .scheme = scheme,
                      .packing = matrix.transposed ? Packing::transposed : Packing::rows,
                      .codes = {matrix.name, dtype_of_codes(row.encoding.element),
                                shape(matrix.rows, row.row_bytes())}};
  TensorSpec scales{sibling_of(matrix.name, "weight_scale"), stored_name(scale_dtype)};
  if (scheme.static_input)
    layout.input_scale = {sibling_of(matrix.name, "input_scale"), scales.dtype};
  if (scheme.format == Format::fp8) {
    layout.tensor_scale = scales;
    return layout;
  }
  if (row.encoding.scale == ScaleType::e4m3) scales.dtype = "F8_E4M3";
  if (row.encoding.scale == ScaleType::e8m0) scales.dtype = "U8";
  const StoredMatrix tiled{.matrix = matrix, .scheme = scheme};
  scales.shape = shape(tiled.scale_rows(), tiled.scale_columns());
  layout.scales = scales;
  return layout;
}

std::string stored_name(DType float_dtype) {
  if (float_dtype == DType::f32) return "F32";
  return float_dtype == DType::f16 ? "F16" : "BF16";
}

void write_scalar(const ShardWriter& shards, const TensorSpec& tensor, float value) {
  shards.write(tensor.name, 0,
               Tensor::borrow(DType::f32, {1}, &value).to(dtype_named(tensor.dtype)));
}

std::string describe_groups(const Scheme& scheme, std::string_view more_fields) {
  return text(
      R"({{"group_0": {{"targets": ["Linear"], "weights": {}, "input_activations": {}{}}}}})",
      describe_arguments(scheme, false), scheme.input ? describe_arguments(scheme, true) : "null",
      more_fields);
}

std::string describe_kv_cache(bool fp8) {
  return fp8 ? R"({"num_bits": 8, "type": "float", "dynamic": false})" : "null";
}

}  // namespace nybble
