#include "nybble/quantize.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>
#include <vector>

#include "bindings.h"

namespace nybble::python {
namespace {

using nb::literals::operator""_a;

Progress heeding_signals(nb::handle progress) { return with_progress({}, progress).progress; }

nb::dict to_dict(const QuantizeReport& report) {
  nb::dict d;
  d["method"] = report.method;
  d["dialect"] = report.dialect;
  d["group_size"] = report.group;
  d["activations"] = report.activations ? nb::cast(to_string(*report.activations)) : nb::none();
  d["source_bytes"] = report.source_bytes;
  d["unreached_experts"] = report.unreached_experts;
  nb::list quantized;
  for (const QuantizeReport::Matrix& matrix : report.quantized) {
    nb::dict entry;
    entry["module"] = matrix.module;
    entry["bytes"] = matrix.bytes;
    entry["relative_error"] = matrix.relative_error;
    quantized.append(entry);
  }
  d["quantized"] = quantized;
  nb::list kept;
  for (const QuantizeReport::Kept& tensor : report.kept) {
    nb::dict entry;
    entry["name"] = tensor.name;
    entry["dtype"] = tensor.dtype;
    entry["bytes"] = tensor.bytes;
    entry["reason"] = tensor.reason;
    kept.append(entry);
  }
  d["kept"] = kept;
  return d;
}

nb::dict run_quantize(const std::string& folder, const std::string& output,
                      const std::string& format, QuantizeOptions options, nb::handle progress) {
  options.format = parse_format(format);
  options.progress = heeding_signals(progress);
  nb::dict d = to_dict(without_gil([&] { return quantize_model(folder, output, options); }));
  d["format"] = to_string(options.format);
  return d;
}

nb::dict run_evaluate(LLM& model, LLM* base, const std::vector<TokenIds>& sequences,
                      nb::handle progress) {
  const Quality quality = without_gil(
      [&] { return evaluate_model(model, base, sequences, heeding_signals(progress)); });
  nb::dict d;
  d["tokens"] = quality.tokens;
  d["perplexity"] = quality.perplexity;
  if (base == nullptr) return d;
  d["base_perplexity"] = quality.base_perplexity;
  d["kl"] = quality.kl;
  d["top1_agreement"] = quality.top1_agreement;
  return d;
}

}  // namespace

void bind_quantize(nb::module_& module) {
  nb::class_<QuantizeOptions>(module, "QuantizeOptions")
      .def(nb::init<>())
      .def_rw("method", &QuantizeOptions::method)
      .def_rw("dialect", &QuantizeOptions::dialect)
      .def_rw("exclude", &QuantizeOptions::exclude)
      .def_rw("only_experts", &QuantizeOptions::only_experts)
      .def_rw("calibration", &QuantizeOptions::calibration)
      .def_rw("weight_only", &QuantizeOptions::weight_only)
      .def_rw("fp8_kv_cache", &QuantizeOptions::fp8_kv_cache)
      .def_rw("shard_bytes", &QuantizeOptions::shard_bytes)
      .def_rw("device", &QuantizeOptions::device)
      .def_rw("threads", &QuantizeOptions::threads);
  module.def("quantize_model", &run_quantize);
  module.def("evaluate_model", &run_evaluate, "model"_a, "base"_a.none(), "sequences"_a,
             "progress"_a);
}

}  // namespace nybble::python
