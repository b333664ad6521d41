#include "nybble/llm.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>

#include "bindings.h"

namespace nybble::python {
namespace {

using nb::literals::operator""_a;

void make_options(ModelOptions* self, const std::string& device, int threads,
                  const std::optional<std::string>& quantize, const std::string& activations,
                  const std::string& kv_cache_dtype, int tensor_parallel_size, bool random_weights,
                  int64_t max_context, int64_t max_sequences, int64_t max_step_tokens) {
  new (self)
      ModelOptions{.device = device,
                   .threads = threads,
                   .quantize = quantize ? std::optional(parse_format(*quantize)) : std::nullopt,
                   .activations = parse_activation_mode(activations),
                   .kv_cache_dtype = kv_cache_dtype,
                   .tensor_parallel_size = tensor_parallel_size,
                   .random_weights = random_weights,
                   .max_context = max_context,
                   .max_sequences = max_sequences,
                   .max_step_tokens = max_step_tokens};
}

RequestId submit(LLM& llm, const TokenIds& prompt, std::optional<float> temperature,
                 std::optional<int64_t> top_k, std::optional<float> top_p,
                 std::optional<float> min_p, std::optional<uint64_t> seed,
                 std::optional<int64_t> max_tokens, const TokenIds& stop_token_ids,
                 bool ignore_eos) {
  return llm.submit(prompt, {.temperature = temperature,
                             .top_k = top_k,
                             .top_p = top_p,
                             .min_p = min_p,
                             .seed = seed,
                             .max_tokens = max_tokens,
                             .stop_token_ids = stop_token_ids,
                             .ignore_eos = ignore_eos});
}

nb::list step(LLM& llm) {
  nb::list tokens;
  for (const auto& [request, token, finish] : without_gil([&] { return llm.step(); })) {
    tokens.append(nb::make_tuple(
        request, token, finish == FinishReason::none ? nb::none() : nb::cast(to_string(finish))));
  }
  return tokens;
}

}  // namespace

ModelOptions with_progress(ModelOptions options, nb::handle progress) {
  options.progress = [progress](int64_t done_bytes, int64_t total_bytes) {
    const nb::gil_scoped_acquire gil;
    check_signals();
    progress(done_bytes, total_bytes);
  };
  return options;
}

void bind_llm(nb::module_& module) {
  nb::class_<ModelOptions>(module, "ModelOptions")
      .def("__init__", &make_options, "device"_a, "threads"_a, "quantize"_a.none(), "activations"_a,
           "kv_cache_dtype"_a, "tensor_parallel_size"_a, "random_weights"_a, "max_context"_a,
           "max_sequences"_a, "max_step_tokens"_a);

  nb::class_<LLM>(module, "LLM")
      .def(
          "__init__",
          [](LLM* self, const std::string& folder, const ModelOptions& options,
             nb::handle progress) { new (self) LLM(folder, with_progress(options, progress)); },
          WithoutGil())
      .def("info", [](const LLM& llm) { return to_dict(llm.info()); })
      .def("explain",
           [](const LLM& llm, int64_t tokens) {
             return to_dict(without_gil([&] { return llm.explain(tokens); }));
           })
      .def("submit", &submit, "prompt"_a, "temperature"_a.none(), "top_k"_a.none(),
           "top_p"_a.none(), "min_p"_a.none(), "seed"_a.none(), "max_tokens"_a.none(),
           "stop_token_ids"_a, "ignore_eos"_a, WithoutGil())
      .def("step", &step)
      .def("cancel", &LLM::cancel, WithoutGil())
      .def("logits", &LLM::logits, WithoutGil());

  module.def("explain_model", [](const std::string& folder, const ModelOptions& options,
                                 int64_t tokens, const std::string& target) {
    return to_dict(without_gil([&] { return explain_model(folder, options, tokens, target); }));
  });
}

}  // namespace nybble::python
