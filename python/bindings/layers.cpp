#include "nybble/layers.h"

#include <nanobind/stl/string.h>

#include <string>

#include "bindings.h"

namespace nybble::python {
namespace {

using nb::literals::operator""_a;

template <class Layer>
nb::dict explain(const Layer& layer, int64_t tokens, const std::string& target) {
  return to_dict(without_gil([&] { return layer.explain(tokens, target); }));
}

void make_linear(Linear* self, const Parameter& weight, const Parameter& bias,
                 const std::string& activations, int threads) {
  new (self) Linear(weight, bias, {parse_activation_mode(activations), threads});
}

void make_moe(MoE* self, const Parameter& up, const Parameter& down, const Parameter& gate,
              const Parameter& up_bias, const Parameter& down_bias, const Parameter& gate_bias,
              const std::string& activation, const std::string& routing, int top_k,
              const std::string& activations, int threads) {
  new (self) MoE({.up = up,
                  .down = down,
                  .gate = gate,
                  .up_bias = up_bias,
                  .down_bias = down_bias,
                  .gate_bias = gate_bias,
                  .activation = parse_activation(activation, static_cast<bool>(gate)),
                  .routing = parse_routing(routing),
                  .top_k = top_k},
                 {parse_activation_mode(activations), threads});
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<Parameter>(module, "Parameter")
      .def(nb::init<>())
      .def(nb::init<const Tensor&>(), WithoutGil())
      .def(nb::init<const QuantizedTensor&>(), WithoutGil())
      .def("__bool__", &Parameter::operator bool);

  nb::class_<Linear>(module, "Linear")
      .def("__init__", &make_linear, "weight"_a, "bias"_a, "activations"_a, "threads"_a,
           WithoutGil())
      .def(
          "run",
          [](const Linear& layer, const Tensor& x, uintptr_t stream) {
            return layer(x, as_stream(stream));
          },
          WithoutGil())
      .def("explain", &explain<Linear>);

  nb::class_<MoE>(module, "MoE")
      .def("__init__", &make_moe, "up"_a, "down"_a, "gate"_a, "up_bias"_a, "down_bias"_a,
           "gate_bias"_a, "activation"_a, "routing"_a, "top_k"_a, "activations"_a, "threads"_a,
           WithoutGil())
      .def(
          "run",
          [](const MoE& layer, const Tensor& x, const Tensor& router_logits, uintptr_t stream) {
            return layer(x, router_logits, as_stream(stream));
          },
          WithoutGil())
      .def("explain", &explain<MoE>);
}

}  // namespace nybble::python
