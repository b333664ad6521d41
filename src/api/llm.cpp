#include "nybble/llm.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <utility>

#include "api/devices.h"
#include "api/llm_access.h"
#include "api/reports.h"
#include "engine/planned_model.h"

namespace nybble {
namespace {

bool has_weights(const std::string& folder) {
  std::error_code error;
  return std::ranges::any_of(
      std::filesystem::directory_iterator(folder, error),
      [](const auto& file) { return file.path().extension() == ".safetensors"; });
}

Checkpoint random_checkpoint(const std::string& folder, const ModelOptions& options) {
  return Checkpoint::random(folder, options.only_experts ? std::nullopt : options.quantize);
}

engine::PlannedModel plan_to_load(const std::string& folder, const ModelOptions& options,
                                  const Backend& backend) {
  const Checkpoint checkpoint =
      options.random_weights ? random_checkpoint(folder, options) : Checkpoint::open(folder);
  const Device& device = backend.device();
  engine::PlannedModel planned =
      engine::plan_model(checkpoint, options, device, kernels_for(device.kind));
  planned.fit(options, backend.free_bytes());
  return planned;
}

ModelInfo info_of(const engine::PlannedModel& planned) {
  return {.architecture = planned.model.architecture,
          .device = nybble::info_of(planned.compiled.device()),
          .vocabulary = planned.model.vocabulary,
          .layers = planned.model.layers,
          .experts = planned.model.experts,
          .experts_per_token = planned.model.experts_per_token,
          .max_context = planned.capacity.context,
          .kv_cache_tokens = planned.capacity.pages * kPageTokens,
          .max_sequences = planned.capacity.sequences,
          .defaults = planned.defaults};
}

}  // namespace

struct LLM::State {
  State(const std::string& folder, const ModelOptions& options,
        const std::shared_ptr<Backend>& backend)
      : planned(plan_to_load(folder, options, *backend)),
        info(info_of(planned)),
        engine(planned.load(backend, options.progress, info.device.kind != DeviceKind::cpu)) {
    planned.model.weights.reset();  // Closes the checkpoint's files.
  }

  engine::PlannedModel planned;
  ModelInfo info;
  engine::Engine engine;
};

LLM::LLM(const std::string& folder, const ModelOptions& options)
    : state_(std::make_unique<State>(
          folder, options,
          Context(options.device, options.threads, options.kernels.target).backend())) {}

LLM::LLM(LLM&&) noexcept = default;
LLM& LLM::operator=(LLM&&) noexcept = default;
LLM::~LLM() = default;

const ModelInfo& LLM::info() const { return state_->info; }

ModelReport LLM::explain(int64_t tokens) const { return report_model(state_->planned, tokens); }

RequestId LLM::submit(const TokenIds& prompt, const SamplingParams& params) {
  return state_->engine.submit(prompt, params);
}

std::vector<NewToken> LLM::step() { return state_->engine.step(); }

void LLM::cancel(RequestId request) { state_->engine.cancel(request); }

void LLM::allow_tokens(RequestId request, TokenMask mask) {
  state_->engine.allow_tokens(request, std::move(mask));
}

EngineStats LLM::stats() const { return state_->engine.stats(); }

bool LLM::has_requests() const { return state_->engine.has_requests(); }

std::vector<Completion> LLM::generate(const std::vector<TokenIds>& prompts,
                                      const SamplingParams& params) {
  return state_->engine.generate(prompts, params);
}

Tensor LLM::logits(const TokenIds& ids, int64_t chunk_tokens) {
  return state_->engine.logits(ids, chunk_tokens);
}

std::vector<OpTime> LLM::profile_decode(int64_t sequences, int64_t context) {
  return state_->engine.profile_decode(sequences, context);
}

engine::Engine& engine_of(LLM& llm) { return llm.state_->engine; }

ModelReport explain_model(const std::string& folder, const ModelOptions& options, int64_t tokens,
                          std::string_view target) {
  const Device device = describe_device(target.empty() ? options.device : target, options.threads,
                                        options.kernels.target);
  const Checkpoint checkpoint = options.random_weights || !has_weights(folder)
                                    ? random_checkpoint(folder, options)
                                    : Checkpoint::open(folder);
  return report_model(engine::plan_model(checkpoint, options, device, kernels_for(device.kind)),
                      tokens);
}

std::string_view to_string(FinishReason reason) {
  constexpr std::array kNames{"none", "stop", "length", "error"};
  return kNames.at(static_cast<size_t>(reason));
}

}  // namespace nybble
