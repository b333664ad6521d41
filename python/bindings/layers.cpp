#include "nybble/layers.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "bindings.h"

namespace nybble::python {
namespace {

template <class Layer>
nb::dict explain(const Layer& layer, int64_t tokens, const std::string& target) {
  return to_dict(without_gil([&] { return layer.explain(tokens, target); }));
}

void bind_options(nb::module_& module) {
  nb::enum_<MoeOverlap>(module, "MoeOverlap")
      .value("auto", MoeOverlap::automatic)
      .value("on", MoeOverlap::on)
      .value("off", MoeOverlap::off);
  nb::class_<KernelOptions>(module, "KernelOptions")
      .def(nb::init<std::string, std::vector<std::string>, bool, MoeOverlap, std::string>());
  nb::class_<ProgramOptions>(module, "ProgramOptions")
      .def("__init__", [](ProgramOptions* self, const std::string& activations, int threads,
                          const KernelOptions& kernels) {
        new (self) ProgramOptions{parse_activation_mode(activations), threads, kernels};
      });
  nb::class_<Rounding>(module, "Rounding")
      .def(nb::init<>())
      .def("__init__", [](Rounding* self, const std::string& format, float amax) {
        new (self) Rounding{parse_format(format), amax};
      });
}

void make_linear(Linear* self, const Parameter& weight, const Parameter& bias,
                 const Rounding& round_input, const ProgramOptions& options) {
  new (self)
      Linear(LinearParameters{.up = weight, .bias = bias, .round_input = round_input}, options);
}

void make_moe(MoE* self, MoeParameters parameters, const std::string& activation,
              const std::string& routing, const ProgramOptions& options) {
  parameters.activation = parse_activation(activation, static_cast<bool>(parameters.gate));
  parameters.routing = parse_routing(routing);
  new (self) MoE(parameters, options);
}

void bind_moe_parameters(nb::module_& module) {
  nb::class_<MoeParameters>(module, "MoeParameters")
      .def(nb::init<>())
      .def_rw("up", &MoeParameters::up)
      .def_rw("down", &MoeParameters::down)
      .def_rw("gate", &MoeParameters::gate)
      .def_rw("up_bias", &MoeParameters::up_bias)
      .def_rw("down_bias", &MoeParameters::down_bias)
      .def_rw("gate_bias", &MoeParameters::gate_bias)
      .def_rw("top_k", &MoeParameters::top_k)
      .def_rw("choice_bias", &MoeParameters::choice_bias)
      .def_rw("groups", &MoeParameters::groups)
      .def_rw("top_groups", &MoeParameters::top_groups)
      .def_rw("scores_per_group", &MoeParameters::scores_per_group)
      .def_rw("scale", &MoeParameters::scale)
      .def_rw("weigh_inputs", &MoeParameters::weigh_inputs)
      .def_rw("round_input", &MoeParameters::round_input)
      .def_rw("round_inner", &MoeParameters::round_inner)
      .def_rw("shared_up", &MoeParameters::shared_up)
      .def_rw("shared_down", &MoeParameters::shared_down)
      .def_rw("shared_gate", &MoeParameters::shared_gate);
}

}  // namespace

void bind_layers(nb::module_& module) {
  nb::class_<Parameter>(module, "Parameter")
      .def(nb::init<>())
      .def(nb::init<const Tensor&>(), WithoutGil())
      .def(nb::init<const QuantizedTensor&>(), WithoutGil())
      .def("__bool__", &Parameter::operator bool);

  bind_options(module);
  bind_moe_parameters(module);

  nb::class_<Linear>(module, "Linear")
      .def("__init__", &make_linear, WithoutGil())
      .def(
          "run",
          [](const Linear& layer, const Tensor& x, uintptr_t stream) {
            return layer(x, as_stream(stream));
          },
          WithoutGil())
      .def("explain", &explain<Linear>);

  nb::class_<MoE>(module, "MoE")
      .def("__init__", &make_moe, WithoutGil())
      .def(
          "run",
          [](const MoE& layer, const Tensor& x, const Tensor& router_logits, uintptr_t stream) {
            return layer(x, router_logits, as_stream(stream));
          },
          WithoutGil())
      .def("explain", &explain<MoE>);
}

}  // namespace nybble::python
