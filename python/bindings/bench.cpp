#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <vector>

#include "bench/attention.h"
#include "bench/inputs.h"
#include "bench/layer.h"
#include "bench/model.h"
#include "bindings.h"
#include "nybble/layers.h"

namespace nybble::python {
namespace {

using nb::literals::operator""_a;

void make_layer_bench(bench::LayerBench* self, int64_t hidden, int64_t intermediate,
                      int64_t experts, int top_k, const std::string& activation, bool gated,
                      bool biases, const std::string& format, const std::string& device,
                      const ProgramOptions& options) {
  new (self) bench::LayerBench({.hidden = hidden,
                                .intermediate = intermediate,
                                .experts = experts,
                                .top_k = top_k,
                                .activation = parse_activation(activation, gated),
                                .gated = gated,
                                .biases = biases},
                               parse_format(format), device, options);
}

nb::dict run_layer(const bench::LayerBench& layer, int64_t tokens, bool skewed,
                   double bytes_per_second) {
  const bench::LayerResult result =
      without_gil([&] { return layer.run(tokens, skewed, bytes_per_second); });
  nb::dict d;
  d["tokens"] = tokens;
  d["activations"] = result.activations;
  d["kernel"] = result.kernel;
  d["plan"] = result.plan;
  d["microseconds"] = result.microseconds;
  d["floor_microseconds"] = result.floor_microseconds;
  d["share_of_floor"] = result.floor_microseconds / result.microseconds;
  d["bound"] = result.compute_bound ? "compute" : "memory";
  d["bytes"] = result.bytes;
  d["experts_touched"] = result.experts_touched;
  d["hot_share"] = result.hot_share;
  d["relative_error"] = result.relative_error;
  d["layers"] = result.layers;
  d["weight_copies"] = result.weight_copies;
  d["weight_bytes"] = result.weight_bytes;
  d["may_fit_cache"] = result.may_fit_cache;
  d["replays"] = result.replays;
  return d;
}

nb::tuple run_attention(bench::AttentionPhase phase, int32_t heads, int32_t kv_heads,
                        int32_t head_size, int32_t sequences, int32_t tokens, bool fp8_cache,
                        const std::string& device, const ProgramOptions& options) {
  const bench::AttentionResult result = without_gil([&] {
    return bench::run_attention({phase, heads, kv_heads, head_size, sequences, tokens, fp8_cache},
                                Context(device, options.threads), options.kernels);
  });
  nb::dict d;
  d["kernel"] = result.kernel;
  d["plan"] = result.plan;
  d["microseconds"] = result.microseconds;
  d["flops"] = result.flops;
  d["bytes"] = result.bytes;
  d["layers"] = result.layers;
  d["replays"] = result.replays;
  return nb::make_tuple(d, result.qkv, result.output);
}

nb::dict run_model(const std::string& folder, const ModelOptions& options, nb::handle progress,
                   int64_t context, int64_t batch, int64_t steps, std::optional<float> temperature,
                   bool profile) {
  const bench::ModelResult result = without_gil([&] {
    return bench::run_model(folder, with_progress(options, progress),
                            {.context = context,
                             .batch = batch,
                             .steps = steps,
                             .temperature = temperature,
                             .profile = profile,
                             .between_steps = check_signals});
  });
  nb::dict d;
  d["architecture"] = result.info.architecture;
  d["device"] = to_dict(result.info.device);
  d["activations"] = result.activations;
  d["context"] = context;
  d["batch"] = batch;
  d["steps"] = steps;
  d["load_seconds"] = result.load_seconds;
  d["weight_bytes"] = result.weight_bytes;
  d["peak_resident_bytes"] = result.peak_resident_bytes;
  d["read_bytes_per_second"] = result.read_bytes_per_second;
  d["prefill_tokens_per_second"] = result.prefill_tokens_per_second;
  d["decode_tokens_per_second"] = static_cast<double>(batch) * 1e6 / result.step_microseconds;
  d["step_microseconds"] = result.step_microseconds;
  d["median_step_microseconds"] = result.median_step_microseconds;
  d["step_bytes"] = result.step_bytes;
  d["floor_microseconds"] = result.floor_microseconds;
  d["share_of_floor"] = result.floor_microseconds / result.step_microseconds;
  d["experts_touched"] = result.experts_touched;
  d["experts_touched_if_uniform"] = result.experts_touched_if_uniform;
  nb::list ops;
  for (const OpTime& time : result.profile) ops.append(to_dict(time));
  d["profile"] = ops;
  return d;
}

}  // namespace

void bind_bench(nb::module_& module) {
  module.def("measure_device", [](const std::string& device, int threads) {
    const Context context = without_gil([&] { return Context(device, threads); });
    const double rate = without_gil([&] { return context.measure_read_bytes_per_second(); });
    return nb::make_tuple(to_dict(context.info()), rate);
  });

  nb::class_<bench::LayerBench>(module, "LayerBench")
      .def("__init__", &make_layer_bench, "hidden"_a, "intermediate"_a, "experts"_a, "top_k"_a,
           "activation"_a, "gated"_a, "biases"_a, "format"_a, "device"_a, "options"_a, WithoutGil())
      .def("run", &run_layer);
  module.def("router_logits", &bench::router_logits, WithoutGil());

  nb::enum_<bench::AttentionPhase>(module, "AttentionPhase")
      .value("prefill", bench::AttentionPhase::prefill)
      .value("decode", bench::AttentionPhase::decode)
      .value("encode", bench::AttentionPhase::encode);
  module.def("bench_attention", &run_attention);

  module.def("bench_model", &run_model, "folder"_a, "options"_a, "progress"_a, "context"_a,
             "batch"_a, "steps"_a, "temperature"_a.none(), "profile"_a);
}

}  // namespace nybble::python
