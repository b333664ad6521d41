#include "nybble/llm.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <thread>
#include <utility>

#include "api/checkpoints.h"
#include "api/devices.h"
#include "api/llm_access.h"
#include "api/reports.h"
#include "engine/planned_model.h"
#include "ranks/remote_runner.h"

namespace nybble {
namespace {

bool has_weights(const std::string& folder) {
  std::error_code error;
  return std::ranges::any_of(
      std::filesystem::directory_iterator(folder, error),
      [](const auto& file) { return file.path().extension() == ".safetensors"; });
}

// A model whose weights are in place, here or in the ranks.
struct Loaded {
  engine::PlannedModel planned;
  std::unique_ptr<engine::StepRunner> runner;
  const ranks::RemoteRunner* remote = nullptr;
};

bool runs_ahead(const Device& device) { return device.kind != DeviceKind::cpu; }

Loaded load_here(const std::string& folder, const ModelOptions& options) {
  const auto backend = Context(options.device, options.threads, options.kernels.target).backend();
  const Device& device = backend->device();
  const Checkpoint checkpoint = checkpoint_to_load(folder, options);
  Loaded loaded{engine::plan_model(engine::build_share(checkpoint, options), checkpoint, options,
                                   device, kernels_for(device.kind))};
  require(options.tensor_parallel_size == 1 || options.one_rank_alone,
          "tensor_parallel_size: a split model needs connect_ranks");
  loaded.planned.fit(options, backend->free_bytes());
  loaded.runner = loaded.planned.load_runner(backend, options.progress, runs_ahead(device));
  return loaded;
}

// The caches of all ranks are sized for rank 0, which has the largest share.
Loaded load_in_ranks(const std::string& folder, const ModelOptions& options) {
  const Checkpoint checkpoint = checkpoint_to_load(folder, options);
  engine::StepGraph share = engine::build_share(checkpoint, options);
  auto remote = std::make_unique<ranks::RemoteRunner>(options);
  const auto [device, free_bytes] = remote->open(options);
  Loaded loaded{.planned = engine::plan_model(std::move(share), checkpoint, options, device,
                                              kernels_for(device.kind)),
                .remote = remote.get()};
  loaded.planned.fit(options, free_bytes);
  remote->load(folder, options, loaded.planned.capacity);
  loaded.runner = std::move(remote);
  return loaded;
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
  explicit State(Loaded loaded)
      : planned(std::move(loaded.planned)),
        info(info_of(planned)),
        engine(
            planned.engine_with(std::move(loaded.runner), runs_ahead(planned.compiled.device()))) {
    planned.model.weights.reset();  // Closes the checkpoint's files.
    if (loaded.remote == nullptr) return;
    watcher = loaded.remote->watch([this](const std::string& why) { engine.inject_failure(why); });
  }

  engine::PlannedModel planned;
  ModelInfo info;
  engine::Engine engine;
  std::jthread watcher;  // So that an idle server learns of a lost rank.
};

LLM::LLM(const std::string& folder, const ModelOptions& options)
    : state_(std::make_unique<State>(options.connect_ranks && !options.one_rank_alone
                                         ? load_in_ranks(folder, options)
                                         : load_here(folder, options))) {}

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
  return report_model(engine::plan_model(engine::build_share(checkpoint, options), checkpoint,
                                         options, device, kernels_for(device.kind)),
                      tokens);
}

std::string_view to_string(FinishReason reason) {
  constexpr std::array kNames{"none", "stop", "length", "error"};
  return kNames.at(static_cast<size_t>(reason));
}

}  // namespace nybble
