#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "bindings.h"

namespace nybble::python {
namespace {

nb::dict to_dict(const FormatReport& format) {
  nb::dict d;
  d["format"] = format.format;
  d["weights"] = format.weights;
  d["parameters"] = format.parameters;
  d["bytes"] = format.bytes;
  return d;
}

nb::dict to_dict(const OpReport& op) {
  nb::dict rejected;
  for (const auto& [kernel, reason] : op.rejected) rejected[kernel.c_str()] = reason;
  nb::dict d;
  d["name"] = op.name;
  d["op"] = op.op;
  d["problem"] = op.problem;
  d["kernel"] = op.kernel;
  d["plan"] = op.plan;
  d["estimated_microseconds"] = op.microseconds;
  d["rejected"] = rejected;
  return d;
}

template <class T>
nb::list to_list(const std::vector<T>& items) {
  nb::list list;
  for (const T& item : items) list.append(to_dict(item));
  return list;
}

}  // namespace

nb::dict to_dict(const DeviceInfo& device) {
  nb::dict d;
  d["kind"] = to_string(device.kind);
  d["name"] = device.name;
  d["architecture"] = device.architecture;
  d["processors"] = device.processors;
  d["memory_bytes"] = device.memory_bytes;
  d["nominal_bytes_per_second"] = device.bytes_per_second;
  d["nominal_flops_per_second"] = device.flops_per_second;
  return d;
}

nb::dict to_dict(const ModelInfo& info) {
  nb::dict defaults;
  defaults["temperature"] = info.defaults.temperature;
  defaults["top_k"] = info.defaults.top_k;
  defaults["top_p"] = info.defaults.top_p;
  defaults["min_p"] = info.defaults.min_p;
  defaults["repetition_penalty"] = info.defaults.repetition_penalty;
  defaults["stop_token_ids"] = info.defaults.stop_token_ids;
  nb::dict d;
  d["architecture"] = info.architecture;
  d["device"] = to_dict(info.device);
  d["vocabulary"] = info.vocabulary;
  d["layers"] = info.layers;
  d["experts"] = info.experts;
  d["experts_per_token"] = info.experts_per_token;
  d["max_context"] = info.max_context;
  d["kv_cache_tokens"] = info.kv_cache_tokens;
  d["max_sequences"] = info.max_sequences;
  d["defaults"] = defaults;
  return d;
}

nb::dict to_dict(const ProgramReport& report) {
  nb::dict d;
  d["device"] = to_dict(report.device);
  d["activations"] = report.activations;
  d["formats"] = to_list(report.formats);
  d["weight_bytes"] = report.weight_bytes;
  d["scratch_bytes"] = report.scratch_bytes;
  d["ops"] = to_list(report.ops);
  return d;
}

nb::dict to_dict(const ModelReport& report) {
  nb::dict d;
  d["architecture"] = report.architecture;
  d["from_config"] = report.from_config;
  d["tokens"] = report.tokens;
  d["max_context"] = report.max_context;
  d["kv_bytes_per_token"] = report.kv_bytes_per_token;
  d["state_bytes_per_sequence"] = report.state_bytes_per_sequence;
  d["weight_bytes_per_token"] = report.weight_bytes_per_token;
  d["ranks"] = report.ranks;
  d["collectives"] = report.collectives;
  d["exchanged_bytes_per_token"] = report.exchanged_bytes_per_token;
  d["decode_ceiling_tokens_per_second"] =
      report.step.device.bytes_per_second / static_cast<double>(report.weight_bytes_per_token);
  d.update(to_dict(report.step));
  return d;
}

nb::dict to_dict(const OpTime& time) {
  nb::dict d;
  d["name"] = time.name;
  d["op"] = time.op;
  d["kernel"] = time.kernel;
  d["microseconds"] = time.microseconds;
  return d;
}

}  // namespace nybble::python
