#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/export.h"

namespace nybble {

// FP4, FP8 and E8M0 data travel as u8; a Format says how to read them.
enum class DType : uint8_t { f32, f16, bf16, i32, i64, i8, u8 };
enum class DeviceKind : uint8_t { cpu, cuda };

using Shape = std::vector<int64_t>;

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::i64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::f16:
    case DType::bf16:
      return 2;
    default:
      return 1;
  }
}
constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16;
}

NYBBLE_API std::string_view to_string(DType dtype);
NYBBLE_API std::string_view to_string(DeviceKind kind);
NYBBLE_API std::string to_string(const Shape& shape);
NYBBLE_API int64_t element_count(const Shape& shape);

// A view of an array. Copies share the data, which `owner` keeps alive unless it is borrowed.
struct NYBBLE_API Tensor {
  DType dtype = DType::f32;
  Shape shape;
  Shape strides;  // In elements, possibly negative. Empty means row-major and contiguous.
  void* data = nullptr;
  DeviceKind device = DeviceKind::cpu;
  int device_index = 0;
  std::shared_ptr<void> owner;

  // New host memory, aligned to 64 bytes.
  static Tensor empty(DType dtype, Shape shape);
  static Tensor zeros(DType dtype, Shape shape);
  // The caller's contiguous host memory, which must outlive the view.
  static Tensor borrow(DType dtype, Shape shape, const void* data);

  int64_t count() const { return element_count(shape); }
  int64_t bytes() const { return count() * size_of(dtype); }
  bool is_contiguous() const;

  // For host tensors. Each returns the tensor itself if it needs no change.
  Tensor contiguous() const;
  Tensor to(DType float_dtype) const;  // Between float types; the result is contiguous.

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace nybble
