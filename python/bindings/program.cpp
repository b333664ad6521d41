#include "nybble/program.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "nybble/error.h"
#include "nybble/layers.h"

namespace nybble::python {
namespace {

DType parse_dtype(const std::string& name) {
  for (const DType dtype :
       {DType::f32, DType::f16, DType::bf16, DType::i32, DType::i64, DType::i8, DType::u8}) {
    if (to_string(dtype) == name) return dtype;
  }
  throw Error("expected the name of an array type, found '" + name + "'");
}

std::vector<std::string> names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(port.name);
  return names;
}

void bind_functions(nb::module_& module) {
  nb::enum_<Function>(module, "Function")
      .value("abs", Function::abs)
      .value("sqrt", Function::sqrt)
      .value("rsqrt", Function::rsqrt)
      .value("exp", Function::exp)
      .value("log", Function::log)
      .value("sin", Function::sin)
      .value("cos", Function::cos)
      .value("tanh", Function::tanh)
      .value("erf", Function::erf)
      .value("sigmoid", Function::sigmoid)
      .value("floor", Function::floor)
      .value("round", Function::round)
      .value("add", Function::add)
      .value("subtract", Function::subtract)
      .value("multiply", Function::multiply)
      .value("divide", Function::divide)
      .value("power", Function::power)
      .value("maximum", Function::maximum)
      .value("minimum", Function::minimum)
      .value("equal", Function::equal)
      .value("less", Function::less)
      .value("less_equal", Function::less_equal)
      .value("where", Function::where);
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::sum)
      .value("mean", Reduction::mean)
      .value("max", Reduction::max)
      .value("argmax", Reduction::argmax)
      .value("softmax", Reduction::softmax)
      .value("cumulative_sum", Reduction::cumulative_sum);
}

void bind_builder(nb::module_& module) {
  using Builder = ProgramBuilder;
  nb::class_<Size>(module, "Size")
      .def(nb::init<int64_t>())
      .def("__mul__", [](const Size& a, const Size& b) { return a * b; });
  const nb::class_<Expr> expr(module, "Expr");

  nb::class_<Builder>(module, "ProgramBuilder")
      .def(nb::init<>())
      .def("symbol", &Builder::symbol)
      .def("sum", &Builder::sum)
      .def("input",
           [](Builder& builder, const std::string& name, const std::string& dtype,
              const std::vector<Size>& shape) {
             return builder.input(name, parse_dtype(dtype), shape);
           })
      .def("output", &Builder::output)
      .def("constant", &Builder::constant, WithoutGil())
      .def("set_scope", &Builder::set_scope)
      .def("shape", &Builder::shape)
      .def(
          "linear",
          [](Builder& builder, Expr x, const Parameter& weight, const Parameter& bias) {
            return builder.linear(x, {.up = weight, .bias = bias});
          },
          WithoutGil())
      .def(
          "convolve",
          [](Builder& builder, Expr x, const Parameter& weight, const Parameter& bias,
             const Shape& size, const Shape& stride, const Shape& padding, const Shape& dilation) {
            return builder.convolve(x, {.up = weight, .bias = bias},
                                    {size, stride, padding, dilation});
          },
          WithoutGil())
      .def("matmul", &Builder::matmul)
      .def(
          "attention",
          [](Builder& builder, Expr queries, Expr keys, Expr values, std::optional<float> scale,
             bool causal, std::optional<Expr> mask, std::optional<Expr> bounds) {
            return builder.attention(queries, keys, values, {scale, causal, mask, bounds});
          },
          nb::arg("queries"), nb::arg("keys"), nb::arg("values"), nb::arg("scale").none(),
          nb::arg("causal"), nb::arg("mask").none(), nb::arg("bounds").none())
      .def("embedding", [](Builder& builder, Expr ids,
                           const Parameter& table) { return builder.embedding(ids, table); })
      .def("rms_norm", &Builder::rms_norm)
      .def("layer_norm", &Builder::layer_norm)
      .def("activate",
           [](Builder& builder, Expr x, const std::string& activation) {
             return builder.activate(x, parse_activation(activation, false));
           })
      .def("elementwise", &Builder::elementwise)
      .def("reduce", &Builder::reduce)
      .def("quantize", [](Builder& builder, Expr x, const std::string& format,
                          float amax) { return builder.quantize(x, parse_format(format), amax); })
      .def("cast", [](Builder& builder, Expr x,
                      const std::string& dtype) { return builder.cast(x, parse_dtype(dtype)); })
      .def("reshape", &Builder::reshape)
      .def("permute", &Builder::permute)
      .def("expand", &Builder::expand)
      .def("slice", &Builder::slice)
      .def("concat", &Builder::concat)
      .def("take", &Builder::take)
      .def(
          "compile",
          [](const Builder& builder, ProgramOptions options,
             const std::optional<std::string>& quantize) {
            if (quantize) options.quantize = parse_format(*quantize);
            return builder.compile(options);
          },
          nb::arg("options"), nb::arg("quantize").none(), WithoutGil());
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def_static("load", &Program::load, WithoutGil())
      .def("save", &Program::save, WithoutGil())
      .def_prop_ro("notes", [](const Program& program) { return lenient_str(program.notes()); })
      .def_prop_ro("input_names", [](const Program& program) { return names_of(program.inputs()); })
      .def_prop_ro("output_names",
                   [](const Program& program) { return names_of(program.outputs()); })
      .def(
          "run",
          [](const Program& program, const std::vector<Tensor>& inputs, uintptr_t stream) {
            return program.run(inputs, as_stream(stream));
          },
          WithoutGil())
      .def("explain",
           [](const Program& program, const std::vector<Shape>& shapes, const std::string& target) {
             return to_dict(without_gil([&] { return program.explain(shapes, target); }));
           });

  bind_functions(module);
  bind_builder(module);
}

}  // namespace nybble::python
