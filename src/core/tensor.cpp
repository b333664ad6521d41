#include "nybble/tensor.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "core/error.h"
#include "core/numeric.h"

namespace nybble {
namespace {

constexpr int64_t kAlignment = 64;

// Copies the sub-array that starts at `from` and spans the axes from `axis` on.
void gather(const Tensor& x, size_t axis, const std::byte* from, std::byte*& to) {
  const int64_t size = size_of(x.dtype);
  const bool innermost = axis + 1 == x.shape.size();
  if (innermost && x.strides[axis] == 1) {
    std::memcpy(to, from, x.shape[axis] * size);
    to += x.shape[axis] * size;
    return;
  }
  for (int64_t i = 0; i < x.shape[axis]; ++i, from += x.strides[axis] * size) {
    if (innermost) {
      std::memcpy(to, from, size);
      to += size;
    } else {
      gather(x, axis + 1, from, to);
    }
  }
}

}  // namespace

std::string_view to_string(DType dtype) {
  constexpr std::array kNames{"float32", "float16", "bfloat16", "int32", "int64", "int8", "uint8"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string_view to_string(DeviceKind kind) { return kind == DeviceKind::cpu ? "cpu" : "cuda"; }

std::string to_string(const Shape& shape) {
  std::string list;
  for (const int64_t size : shape) list += (list.empty() ? "" : ", ") + std::to_string(size);
  return "[" + list + "]";
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    // The headroom lets callers multiply by an element's size.
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count > int64_t{1} << 56) {
      fail("shape {} has a negative size or too many elements", to_string(shape));
    }
  }
  return count;
}

Tensor Tensor::empty(DType dtype, Shape shape) {
  Tensor x{.dtype = dtype, .shape = std::move(shape)};
  // aligned_alloc would not reuse a freed block of the same size, so its heap grows without bound.
  size_t room = round_up(x.bytes() + 1, kAlignment) + kAlignment;
  x.owner = std::shared_ptr<void>(std::malloc(room), std::free);
  x.data = x.owner.get();
  require(x.data != nullptr, "out of memory: could not allocate {} bytes", x.bytes());
  std::align(kAlignment, x.bytes(), x.data, room);
  return x;
}

Tensor Tensor::zeros(DType dtype, Shape shape) {
  Tensor x = empty(dtype, std::move(shape));
  std::memset(x.data, 0, x.bytes());
  return x;
}

Tensor Tensor::borrow(DType dtype, Shape shape, const void* data) {
  return {.dtype = dtype, .shape = std::move(shape), .data = const_cast<void*>(data)};
}

bool Tensor::is_contiguous() const {
  if (strides.empty() || count() == 0) return true;
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
  }
  return true;
}

Tensor Tensor::contiguous() const {
  if (is_contiguous()) return *this;
  require(device == DeviceKind::cpu, "expected a contiguous array on the GPU, found strides {}",
          to_string(strides));
  Tensor result = empty(dtype, shape);
  auto* to = result.as<std::byte>();
  gather(*this, 0, as<std::byte>(), to);
  return result;
}

Tensor Tensor::to(DType float_dtype) const {
  require(device == DeviceKind::cpu, "expected an array in host memory, found one on the GPU");
  Tensor source = contiguous();
  if (dtype == float_dtype) return source;
  require(is_float(dtype) && is_float(float_dtype), "cannot convert {} to {}", to_string(dtype),
          to_string(float_dtype));
  Tensor result = empty(float_dtype, shape);
  for (int64_t i = 0, n = count(); i < n; ++i) {
    store_float(result.data, float_dtype, i, load_float(source.data, dtype, i));
  }
  return result;
}

}  // namespace nybble
