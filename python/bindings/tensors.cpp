#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>
#include <string>

#include "bindings.h"
#include "nybble/context.h"
#include "nybble/error.h"
#include "nybble/format.h"
#include "nybble/tensor.h"

namespace nybble::python {
namespace {

using Array = nb::ndarray<nb::ro>;
using Code = nb::dlpack::dtype_code;

nb::dlpack::dtype dlpack_type(DType dtype) {
  Code code = is_float(dtype) ? Code::Float : Code::Int;
  if (dtype == DType::bf16) code = Code::Bfloat;
  if (dtype == DType::u8) code = Code::UInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_of(const Array& array) {
  for (const DType dtype :
       {DType::f32, DType::f16, DType::bf16, DType::i32, DType::i64, DType::i8, DType::u8}) {
    if (array.dtype() == dlpack_type(dtype)) return dtype;
  }
  throw Error("expected float32, bfloat16, float16 or 8-bit data, found another " +
              std::to_string(array.dtype().bits) + "-bit type");
}

DeviceKind device_of(const Array& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return DeviceKind::cpu;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return DeviceKind::cuda;
    default:
      throw Error("expected an array on the CPU or a CUDA device, found DLPack device type " +
                  std::to_string(array.device_type()));
  }
}

// NumPy has no bfloat16 of its own, so such arrays cross as their 16 bits.
Tensor import_array(const Array& array, bool bfloat16_bits) {
  if (bfloat16_bits && array.itemsize() != 2) throw Error("bfloat16 bits need a 16-bit type");
  const DeviceKind device = device_of(array);
  return {.dtype = bfloat16_bits ? DType::bf16 : dtype_of(array),
          .shape = Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
          .strides = Shape(array.stride_ptr(), array.stride_ptr() + array.ndim()),
          .data = const_cast<void*>(array.data()),
          .device = device,
          .device_index = device == DeviceKind::cpu ? 0 : array.device_id(),
          .owner = std::make_shared<Array>(array)};
}

nb::ndarray<nb::array_api> export_array(const Tensor& x, bool bfloat16_bits) {
  const std::vector<size_t> shape(x.shape.begin(), x.shape.end());
  const nb::capsule owner(new Tensor(x), [](void* p) noexcept { delete static_cast<Tensor*>(p); });
  return {x.data,
          shape.size(),
          shape.data(),
          owner,
          x.strides.empty() ? nullptr : x.strides.data(),
          bfloat16_bits ? nb::dtype<uint16_t>() : dlpack_type(x.dtype),
          x.device == DeviceKind::cpu ? nb::device::cpu::value : nb::device::cuda::value,
          x.device_index};
}

std::string device_name(const Tensor& x) {
  return x.device == DeviceKind::cpu ? "cpu" : "cuda:" + std::to_string(x.device_index);
}

}  // namespace

void bind_tensors(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_static("from_dlpack", &import_array, nb::arg("array"), nb::arg("bfloat16_bits") = false)
      .def("to_dlpack", &export_array, nb::arg("bfloat16_bits") = false)
      .def_prop_ro("dtype", [](const Tensor& x) { return to_string(x.dtype); })
      .def_ro("shape", &Tensor::shape)
      .def_prop_ro("device", &device_name)
      .def(
          "to_host",
          [](const Tensor& x, uintptr_t stream) { return to_host(x, as_stream(stream)); },
          WithoutGil())
      .def(
          "upload",
          [](const Tensor& x, const std::string& device) { return Context(device).upload(x); },
          WithoutGil());

  nb::class_<QuantizedTensor>(module, "QuantizedTensor")
      .def(
          "__init__",
          [](QuantizedTensor* self, const std::string& format, const Shape& shape,
             const Tensor& codes, const Tensor& scales, const std::optional<Tensor>& global_scale) {
            new (self) QuantizedTensor(parse_format(format), shape, codes, scales, global_scale);
          },
          nb::arg("format"), nb::arg("shape"), nb::arg("codes"), nb::arg("scales"),
          nb::arg("global_scale").none(), WithoutGil())
      .def_prop_ro("format", [](const QuantizedTensor& q) { return to_string(q.format); })
      .def_ro("shape", &QuantizedTensor::shape)
      .def_ro("codes", &QuantizedTensor::codes)
      .def_ro("scales", &QuantizedTensor::scales)
      .def_ro("global_scale", &QuantizedTensor::global_scale)
      .def("dequantize", &QuantizedTensor::dequantize, WithoutGil());

  module.def(
      "quantize",
      [](const Tensor& x, const std::string& format) { return quantize(x, parse_format(format)); },
      WithoutGil());
}

}  // namespace nybble::python
