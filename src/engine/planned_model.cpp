#include "engine/planned_model.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "engine/capacity.h"
#include "engine/step_block.h"
#include "graph/sharding/shard.h"

namespace nybble::engine {
namespace {

ModelSizes sizes_of(const StepGraph& step) {
  ModelSizes sizes{.context = step.model.max_context,
                   .vocabulary = step.model.vocabulary,
                   .is_recurrent = state_unit_bytes(step.graph).fixed > 0};
  for (const Node& node : step.graph.nodes) {
    if (!node.is<AttentionOp>()) continue;
    sizes.window = std::max<int64_t>(sizes.window, node.as<AttentionOp>().window);
  }
  return sizes;
}

models::KvCache parse_kv_cache(const std::string& dtype) {
  if (dtype == "bf16") return models::KvCache::bf16;
  if (dtype == "fp8") return models::KvCache::fp8;
  require(dtype == "auto", "kv_cache_dtype: expected auto, bf16 or fp8, found '{}'", dtype);
  return models::KvCache::automatic;
}

}  // namespace

StepGraph build_share(const Checkpoint& checkpoint, const ModelOptions& options,
                      std::optional<int> rank) {
  StepGraph step = build_step_graph(
      checkpoint, {.quantize = options.quantize,
                   .only_experts = options.only_experts,
                   .quantize_inputs = options.activations == ActivationMode::checkpoint,
                   .kv_cache = parse_kv_cache(options.kv_cache_dtype)});
  if (rank || options.tensor_parallel_size != 1) {
    shard_graph(step.graph,
                {rank.value_or(0), options.tensor_parallel_size, options.expert_parallel});
  }
  return step;
}

PlannedModel plan_model(StepGraph step, const Checkpoint& checkpoint, const ModelOptions& options,
                        const Device& device, std::span<const KernelEntry> kernels) {
  const Capacity capacity = wanted_capacity(options, sizes_of(step), device.kind);
  return {
      .model = std::move(step.model),
      .compiled = CompiledGraph(
          std::move(step.graph), device, kernels,
          {.activations = options.activations, .language_model = true, .filter = options.kernels}),
      .kernels = kernels,
      .capacity = capacity,
      .defaults = read_sampling_defaults(checkpoint.config(), checkpoint.generation_config()),
      .is_random = checkpoint.is_random(),
      .ranks = options.tensor_parallel_size};
}

Sizes PlannedModel::sizes_of_step(int64_t tokens) const {
  require(tokens >= 1 && tokens <= capacity.context, "tokens: expected 1 to {}, found {}",
          capacity.context, tokens);
  return shape_of({Span{.ids = TokenIds(tokens), .logit_rows = 1}}, capacity, false).sizes();
}

void PlannedModel::fit(const ModelOptions& options, int64_t free_bytes) {
  const Schedule largest = compiled.schedule(largest_shape(capacity).sizes());
  const MemoryNeeds needs{.weight_bytes = compiled.weight_bytes(),
                          .scratch_bytes = largest.memory.arena_bytes + largest.counter_bytes +
                                           Runner::buffer_bytes(capacity, model.vocabulary),
                          .unit_bytes = state_unit_bytes(compiled.graph())};
  capacity = fit_capacity(capacity, options, needs, free_bytes, compiled.device().kind);
}

Engine PlannedModel::load(std::shared_ptr<Backend> backend, const LoadProgress& progress,
                          bool run_ahead) const {
  return engine_with(load_runner(std::move(backend), progress, run_ahead), run_ahead);
}

std::unique_ptr<StepRunner> PlannedModel::load_runner(
    std::shared_ptr<Backend> backend, const LoadProgress& progress, bool run_ahead,
    std::shared_ptr<Communicator> communicator) const {
  Executor executor(compiled, backend, model.weights, progress);
  executor.connect(std::move(communicator));
  return std::make_unique<Runner>(
      std::move(executor), SamplingSetup{std::move(backend), kernels, capacity, model.vocabulary},
      run_ahead);
}

Engine PlannedModel::engine_with(std::unique_ptr<StepRunner> runner, bool run_ahead) const {
  return {std::move(runner), capacity, RequestRules{model.vocabulary, capacity.context, defaults},
          run_ahead};
}

int64_t page_bytes(const Graph& graph) {
  const StateAmounts unit = state_unit_bytes(graph);
  return unit.paged + unit.windowed;
}

}  // namespace nybble::engine
