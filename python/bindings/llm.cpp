#include "nybble/llm.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "api/llm_access.h"
#include "bindings.h"
#include "nybble/step_loop.h"

namespace nybble::python {
namespace {

using nb::literals::operator""_a;

void make_options(ModelOptions* self, const std::string& device, int threads,
                  const std::optional<std::string>& quantize, const std::string& activations,
                  const std::string& kv_cache_dtype, int tensor_parallel_size, bool random_weights,
                  int64_t max_context, int64_t max_sequences, int64_t max_step_tokens,
                  int64_t kv_cache_tokens, double memory_share, bool prefix_caching,
                  const KernelOptions& kernels) {
  new (self)
      ModelOptions{.device = device,
                   .threads = threads,
                   .quantize = quantize ? std::optional(parse_format(*quantize)) : std::nullopt,
                   .activations = parse_activation_mode(activations),
                   .kv_cache_dtype = kv_cache_dtype,
                   .random_weights = random_weights,
                   .kernels = kernels,
                   .tensor_parallel_size = tensor_parallel_size,
                   .max_context = max_context,
                   .kv_cache_tokens = kv_cache_tokens,
                   .max_sequences = max_sequences,
                   .max_step_tokens = max_step_tokens,
                   .memory_share = memory_share,
                   .prefix_caching = prefix_caching};
}

void allow_tokens(LLM& llm, RequestId request, const nb::bytes& bits) {
  TokenMask mask((bits.size() + 3) / 4);
  std::memcpy(mask.data(), bits.data(), bits.size());
  llm.allow_tokens(request, std::move(mask));
}

// The loop's thread takes the GIL to log, so whoever waits for it to stop must not hold that.
struct PythonStepLoop {
  std::unique_ptr<StepLoop> loop;

  explicit PythonStepLoop(LLM& llm) : loop(std::make_unique<StepLoop>(llm)) {}
  ~PythonStepLoop() {
    without_gil([this] { loop.reset(); });
  }
};

void bind_generation(nb::module_& module) {
  module.attr("max_logprobs") = kMaxLogprobs;
  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("seed", &SamplingParams::seed)
      .def_rw("max_tokens", &SamplingParams::max_tokens)
      .def_rw("min_tokens", &SamplingParams::min_tokens)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("allowed_token_ids", &SamplingParams::allowed_token_ids)
      .def_rw("masked", &SamplingParams::masked)
      .def_rw("logprobs", &SamplingParams::logprobs)
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs)
      .def_rw("cache_salt", &SamplingParams::cache_salt);

  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("logprob", &Logprobs::logprob)
      .def_ro("rank", &Logprobs::rank)
      .def_ro("top", &Logprobs::top);

  nb::class_<NewToken>(module, "NewToken")
      .def_ro("request", &NewToken::request)
      .def_ro("token", &NewToken::token)
      .def_ro("logprobs", &NewToken::logprobs)
      .def_ro("cached_tokens", &NewToken::cached_tokens)
      .def_ro("queued_seconds", &NewToken::queued_seconds)
      .def_ro("prompt_logprobs", &NewToken::prompt_logprobs)
      .def_prop_ro("finish_reason", [](const NewToken& token) {
        return token.finish == FinishReason::none ? std::nullopt
                                                  : std::optional(to_string(token.finish));
      });

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("cache_usage", &EngineStats::cache_usage)
      .def_ro("computed_tokens", &EngineStats::computed_tokens)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("prefix_queried_tokens", &EngineStats::prefix_queried_tokens)
      .def_ro("prefix_hit_tokens", &EngineStats::prefix_hit_tokens);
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
  bind_generation(module);
  nb::class_<ModelOptions>(module, "ModelOptions")
      .def("__init__", &make_options, "device"_a, "threads"_a, "quantize"_a.none(), "activations"_a,
           "kv_cache_dtype"_a, "tensor_parallel_size"_a, "random_weights"_a, "max_context"_a,
           "max_sequences"_a, "max_step_tokens"_a, "kv_cache_tokens"_a, "memory_share"_a,
           "prefix_caching"_a, "kernels"_a)
      .def_rw("only_experts", &ModelOptions::only_experts)
      .def_rw("expert_parallel", &ModelOptions::expert_parallel)
      .def_rw("one_rank_alone", &ModelOptions::one_rank_alone)
      .def("use_ranks", [](ModelOptions& options, std::function<std::pair<int, double>()> connect) {
        options.connect_ranks = [connect = std::move(connect)] {
          return std::make_from_tuple<RankConnection>(connect());
        };
      });
  module.def(
      "serve_as_rank",
      [](int descriptor, double timeout_seconds, const std::string& mpi, const std::string& nccl) {
        serve_as_rank({descriptor, timeout_seconds, mpi, nccl});
      },
      WithoutGil());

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
      .def("submit", &LLM::submit, WithoutGil())
      .def("step", &LLM::step, WithoutGil())
      .def("cancel", &LLM::cancel, WithoutGil())
      .def("allow_tokens", &allow_tokens)
      .def("stats", &LLM::stats)
      .def("logits", &LLM::logits, WithoutGil())
      .def("inject_failure",
           [](LLM& llm, const std::string& message) { engine_of(llm).inject_failure(message); });

  nb::class_<PythonStepLoop>(module, "StepLoop")
      .def(nb::init<LLM&>(), nb::keep_alive<1, 2>())
      .def("fileno", [](const PythonStepLoop& self) { return self.loop->descriptor(); })
      .def("take", [](PythonStepLoop& self) {
        StepNews news = self.loop->take();
        return std::pair(std::move(news.tokens), std::move(news.step_tokens));
      });

  module.def("explain_model", [](const std::string& folder, const ModelOptions& options,
                                 int64_t tokens, const std::string& target) {
    return to_dict(without_gil([&] { return explain_model(folder, options, tokens, target); }));
  });
}

}  // namespace nybble::python
