#include "checkpoint/stored_source.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/error.h"
#include "formats/shapes.h"

namespace nybble {

StoredSource::StoredSource(TensorMap tensors, std::shared_ptr<const Dialect> dialect)
    : tensors_(std::move(tensors)), dialect_(std::move(dialect)) {
  if (dialect_ == nullptr || !dialect_->quantizes_weights) return;
  const auto holds_codes = [](const auto& entry) {
    return entry.second.element_bytes() == 1 || entry.second.dtype == "I32";
  };
  require(std::ranges::any_of(tensors_, holds_codes),
          "{}: it declares quantized weights, but every tensor is stored unquantized",
          dialect_->origin);
}

const StoredTensor* StoredSource::find_values(const std::string& name) const {
  for (const char* suffix : {"", "_packed", "_blocks"}) {
    if (const StoredTensor* tensor = find_tensor(tensors_, name + suffix)) return tensor;
  }
  return nullptr;
}

const StoredMatrix& StoredSource::locate(const MatrixRef& matrix) const {
  return located_.get(matrix, [&] {
    const StoredTensor* values = find_values(matrix.name);
    require(values != nullptr, "{}: expected a tensor of shape {}, but the checkpoint has none",
            matrix.name, to_string(stored_shape(matrix)));
    return values->float_dtype() ? locate_floats(matrix, *values)
                                 : locate_quantized(matrix, *values);
  });
}

StoredMatrix StoredSource::locate_floats(const MatrixRef& matrix,
                                         const StoredTensor& values) const {
  const Shape shape = stored_shape(matrix);
  require(same_extents(values.shape, shape), "{}: expected shape {}, found {}", values.name,
          to_string(shape), to_string(values.shape));
  for (const std::string& scale :
       {sibling_of(matrix.name, "weight_scale"), matrix.name + "_scale_inv"}) {
    require(!tensors_.contains(scale), "{}: expected quantized codes to go with {}, found {}",
            values.name, scale, values.describe());
  }
  // A list of exclusions may omit a module, but a list that names it as quantized is wrong.
  if (dialect_ != nullptr) {
    for (const Scheme& scheme : dialect_->schemes(module_of(matrix.name))) {
      require(!scheme.names_module, "{}: expected {} as {} declares, found {}", values.name,
              to_string(scheme.format), dialect_->origin, values.describe());
    }
  }
  return {.matrix = matrix,
          .scheme = {.format = format_of(*values.float_dtype())},
          .packing = matrix.transposed ? Packing::transposed : Packing::rows,
          .codes = &values};
}

StoredMatrix StoredSource::locate_quantized(const MatrixRef& matrix,
                                            const StoredTensor& codes) const {
  require(dialect_ != nullptr,
          "{}: expected BF16, F16 or F32, as no quantization is declared, found {}", codes.name,
          codes.describe());
  std::string first_mismatch;
  for (const Scheme& scheme : dialect_->schemes(module_of(matrix.name))) {
    try {
      return dialect_->locate(tensors_, matrix, scheme);
    } catch (const Error& error) {
      if (!first_mismatch.empty()) continue;
      first_mismatch =
          text("{} ({} declares {})", error.what(), dialect_->origin, to_string(scheme.format));
    }
  }
  require(first_mismatch.empty(), "{}", first_mismatch);
  fail("{}: expected BF16, F16 or F32, as {} leaves it unquantized, found {}", codes.name,
       dialect_->origin, codes.describe());
}

Format StoredSource::format(const MatrixRef& matrix) const { return locate(matrix).scheme.format; }

Encoding StoredSource::encoding(const MatrixRef& matrix) const {
  return locate(matrix).scheme.encoding();
}

Rows StoredSource::read(const MatrixRef& matrix, int64_t first_row, int64_t count) const {
  return read_rows(locate(matrix), first_row, count, recent_);
}

}  // namespace nybble
