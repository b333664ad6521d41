#include "quantize/stages.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "formats/quantize.h"
#include "graph/edit.h"
#include "runtime/allocate.h"
#include "runtime/executor.h"

namespace nybble::quantizer {
namespace {

// In the order of the graph's inputs.
std::vector<std::vector<int32_t>> batch_of(const TokenIds& ids, int64_t pages) {
  const auto counting = [](size_t count) {
    std::vector<int32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  };
  return {ids,
          counting(ids.size()),
          std::vector<int32_t>(ids.size()),
          {0, static_cast<int32_t>(ids.size())},
          counting(pages),
          {-1, 0}};
}

Graph graph_of(const Graph& whole, const Stage& stage, std::span<const ValueId> taps) {
  Graph part{.symbols = whole.symbols, .values = whole.values, .inputs = whole.inputs};
  if (stage.input != kAbsent) part.inputs.push_back(stage.input);
  part.outputs.assign(taps.begin(), taps.end());
  part.outputs.push_back(stage.output);
  std::map<WeightId, WeightId> ids{{kAbsent, kAbsent}};
  for (size_t index = stage.first_node; index < stage.end_node; ++index) {
    for (WeightId& id : part.nodes.emplace_back(whole.nodes[index]).weights) {
      if (!ids.contains(id)) ids[id] = add_weight(part, whole.weights[id]);
      id = ids[id];
    }
  }
  return part;
}

// Gives the outputs in host memory.
std::vector<Tensor> run_on_host(Executor& executor, Backend& backend, const Sizes& sizes,
                                std::span<const Tensor> inputs) {
  const std::shared_ptr<void> stream = backend.make_stream();
  std::vector<Memory> memory;
  const auto place = [&](const Tensor& x) -> void* {
    if (backend.device().kind == DeviceKind::cpu) return x.data;
    return memory.emplace_back(allocate_or_refuse(backend, x.bytes(), "calibration")).get();
  };
  const auto copy = [&](void* to, const void* from, int64_t bytes) {
    if (to != from) backend.copy(to, from, bytes, stream.get());
  };
  Addresses addresses;
  for (const Tensor& input : inputs) {
    void* address = place(input);
    copy(address, input.data, input.bytes());
    addresses.inputs.push_back(address);
  }
  std::vector<Tensor> outputs;
  for (const ValueId id : executor.graph().outputs) {
    const ValueType& type = executor.graph().values[id].type;
    outputs.push_back(Tensor::empty(type.dtype, evaluate(type.shape, sizes)));
    addresses.outputs.push_back(place(outputs.back()));
  }
  executor.run(sizes, addresses, stream.get());
  for (size_t i = 0; i < outputs.size(); ++i)
    copy(outputs[i].data, addresses.outputs[i], outputs[i].bytes());
  backend.synchronize(stream.get());
  return outputs;
}

}  // namespace

SequenceGraph build_sequence_graph(const Checkpoint& checkpoint) {
  GraphBuilder builder;
  const Dim tokens = builder.symbol("tokens");
  const Dim pages = builder.symbol("pages");
  const ValueId ids = builder.input("ids", DType::i32, {tokens});
  const RaggedBatch batch{.positions = builder.input("positions", DType::i32, {tokens}),
                          .row_sequences = builder.input("row_sequences", DType::i32, {tokens}),
                          .spans = builder.input("spans", DType::i32, {{1}, {2}}),
                          .page_table = builder.input("page_table", DType::i32, {{1}, pages}),
                          .state_slots = builder.input("state_slots", DType::i32, {{1}, {2}})};
  // Any format serves to mark the weights that can be quantized.
  SequenceGraph result{.model = models::build_model(
                           checkpoint,
                           {.quantize = Format::int8, .kv_cache = models::KvCache::bf16},
                           {.ids = ids, .batch = batch, .logit_rows = batch.positions}, builder)};
  builder.output(result.model.logits);
  result.graph = builder.finish();
  for (WeightId id = 0; id < std::ssize(result.graph.weights); ++id) {
    Weight& weight = result.graph.weights[id];
    if (!is_quantized(weight.encoding)) continue;
    result.quantizable.insert(id);
    weight.format = result.model.weights->format(weight.slices[0].matrix);
    weight.encoding = encoding_of(weight.format);
  }
  return result;
}

std::vector<Stage> cut_into_stages(const Graph& graph) {
  std::vector<size_t> last_uses(graph.values.size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    for (const ValueId id : graph.nodes[index].inputs) {
      if (id != kAbsent) last_uses[id] = index;
    }
  }
  for (const ValueId id : graph.outputs) last_uses[id] = graph.nodes.size();

  std::vector<Stage> stages;
  std::vector<ValueId> live;
  Stage stage;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    live.insert(live.end(), graph.nodes[index].outputs.begin(), graph.nodes[index].outputs.end());
    std::erase_if(live, [&](ValueId id) { return last_uses[id] <= index; });
    if (live.size() != 1) continue;
    stages.push_back({stage.first_node, index + 1, stage.input, live[0]});
    stage = {.first_node = index + 1, .input = live[0]};
  }
  return stages;
}

StageRunner::StageRunner(const SequenceGraph& model, std::span<const TokenIds> sequences,
                         const Machine& machine)
    : model_(model), sequences_(sequences), machine_(machine), streams_(sequences.size()) {
  for (const TokenIds& ids : sequences) {
    require(!ids.empty() && std::ssize(ids) <= model.model.max_context,
            "calibration: expected sequences of 1 to {} tokens, found {}; choose a shorter context",
            model.model.max_context, ids.size());
    for (const int32_t id : ids) {
      require(id >= 0 && id < model.model.vocabulary,
              "calibration: expected token ids below {}, found {}", model.model.vocabulary, id);
    }
    pages_ = std::max<int64_t>(pages_, ceil_div(std::ssize(ids), kPageTokens));
  }
}

void StageRunner::run(const Stage& stage, std::span<const ValueId> taps, const Observer& observe) {
  Backend& backend = *machine_.backend;
  Executor executor(CompiledGraph(graph_of(model_.graph, stage, taps), backend.device(),
                                  machine_.kernels, {.activations = ActivationMode::full}),
                    machine_.backend, model_.model.weights);
  executor.allocate_state({.paged = pages_, .windowed = pages_, .fixed = 1});
  for (size_t i = 0; i < sequences_.size(); ++i) {
    const auto tokens = std::ssize(sequences_[i]);
    const auto batch = batch_of(sequences_[i], pages_);
    std::vector<Tensor> inputs;
    inputs.reserve(batch.size() + 1);
    for (const auto& numbers : batch)
      inputs.push_back(Tensor::borrow(DType::i32, {std::ssize(numbers)}, numbers.data()));
    if (stage.input != kAbsent) inputs.push_back(streams_[i]);
    const std::vector<Tensor> outputs = run_on_host(executor, backend, {tokens, pages_}, inputs);
    streams_[i] = outputs.back();
    std::vector<Matrix> tapped;
    tapped.reserve(taps.size());
    for (size_t tap = 0; tap < taps.size(); ++tap)
      tapped.emplace_back(to_rows(outputs[tap], 0, tokens));
    observe(tapped);
  }
}

}  // namespace nybble::quantizer
