#include "nybble/program.h"

#include <utility>

#include "api/devices.h"
#include "api/program_state.h"
#include "api/reports.h"
#include "core/error.h"
#include "graph/edit.h"
#include "graph/ops/linear.h"
#include "graph/passes/passes.h"
#include "graph/weights.h"
#include "runtime/timing.h"

namespace nybble {
namespace {

// Replaying saves the host's time for each launch, and costs a copy of each input and output.
constexpr size_t kFewestReplayedNodes = 24;
constexpr size_t kMostReplays = 8;

// Gives each float matrix of a linear this format, as it is read.
void quantize_linears(Graph& graph, const WeightSource& source, Format format) {
  require(format <= Format::int4 && is_quantized(encoding_of(format)),
          "quantize: expected a 4-bit or 8-bit format");
  std::map<WeightId, WeightId> quantized;
  for (Node& node : graph.nodes) {
    if (!node.is<LinearOp>()) continue;
    for (const size_t slot : {LinearOp::kUp, LinearOp::kGate}) {
      WeightId& id = node.weights[slot];
      if (id == kAbsent || is_quantized(source.encoding(graph.weights[id].slices[0].matrix)))
        continue;
      if (!quantized.contains(id)) {
        Weight weight = stored_weight(source, graph.weights[id].slices[0].matrix, format);
        weight.name = graph.weights[id].name;
        quantized[id] = add_weight(graph, std::move(weight));
      }
      id = quantized[id];
    }
  }
}

std::vector<Port> ports_of(const Graph& graph, const std::vector<ValueId>& ids) {
  std::vector<Port> ports;
  for (const ValueId id : ids) {
    Port& port = ports.emplace_back(graph.values[id].name, graph.values[id].type.dtype);
    for (const Dim& size : graph.values[id].type.shape)
      port.shape.push_back(to_string(size, graph.symbols));
  }
  return ports;
}

}  // namespace

ProgramState::ProgramState(StoredProgram program, const ProgramOptions& options)
    : stored_(std::move(program)), options_(options) {
  Graph& graph = stored_.graph;
  require(!graph.inputs.empty() && !graph.outputs.empty(),
          "program: expected at least one input and one output, found {} and {}",
          graph.inputs.size(), graph.outputs.size());
  if (options.activations != ActivationMode::automatic) stored_.activations = options.activations;
  if (options.quantize) quantize_linears(graph, *stored_.weights, *options.quantize);
  remove_dead_code(graph);
  graph_ = graph;
  simplify_general_ops(graph_);
}

void ProgramState::save(const std::string& path, const std::string& notes) const {
  StoredProgram program = stored_;
  program.notes = notes;
  write_program(path, program, Context("cpu", options_.threads).info().processors);
}

std::vector<Tensor> ProgramState::run(const std::vector<Tensor>& inputs, Stream stream) {
  Call call = prepare(inputs);
  Backend& backend = *call.context.backend();
  const std::scoped_lock lock(mutex_);
  Loaded& loaded = load(call);
  const auto copy_all = [&](const std::vector<Tensor>& to, const std::vector<Tensor>& from) {
    for (size_t i = 0; i < to.size(); ++i) {
      if (to[i].count() > 0) backend.copy(to[i].data, from[i].data, to[i].bytes(), stream);
    }
  };
  loaded.last_run->precede(stream);
  if (const Replay* replay = find_replay(loaded, call)) {
    copy_all(replay->inputs, call.inputs);
    replay->recording->replay(stream);
    copy_all(call.outputs, replay->outputs);
  } else {
    loaded.executor.run(call.sizes, call.addresses, stream);
  }
  loaded.last_run->mark(stream);
  return std::move(call.outputs);
}

// Records a long graph once it meets the same sizes twice in a row.
ProgramState::Replay* ProgramState::find_replay(Loaded& loaded, const Call& call) {
  if (loaded.executor.graph().nodes.size() < kFewestReplayedNodes) return nullptr;
  const bool repeats = std::exchange(loaded.last_sizes, call.sizes) == call.sizes;
  if (const auto found = loaded.replays.find(call.sizes); found != loaded.replays.end()) {
    return &found->second;
  }
  if (!repeats) return nullptr;
  loaded.last_run->wait();
  if (loaded.replays.size() == kMostReplays) loaded.replays.clear();
  Replay replay;
  Addresses addresses;
  for (const Tensor& x : call.inputs) {
    addresses.inputs.push_back(
        replay.inputs.emplace_back(call.context.empty(x.dtype, x.shape)).data);
  }
  for (const Tensor& y : call.outputs) {
    addresses.outputs.push_back(
        replay.outputs.emplace_back(call.context.empty(y.dtype, y.shape)).data);
  }
  replay.recording = loaded.executor.record(call.sizes, addresses);
  return &loaded.replays.emplace(call.sizes, std::move(replay)).first->second;
}

Timing ProgramState::time(const std::vector<Tensor>& inputs, int replays) {
  require(replays >= 1, "replays: expected at least 1, found {}", replays);
  Call call = prepare(inputs);
  Backend& backend = *call.context.backend();
  const std::scoped_lock lock(mutex_);
  Loaded& loaded = load(call);
  loaded.last_run->wait();

  const std::unique_ptr<Recording> recording = loaded.executor.record(call.sizes, call.addresses);
  return {time_replays(*recording, backend, replays), std::move(call.outputs)};
}

ProgramReport ProgramState::explain(const std::vector<Shape>& inputs,
                                    std::string_view target) const {
  const Sizes sizes = sizes_for_inputs(graph_, inputs);
  return report_program(
      compile(describe_device(target, options_.threads, options_.kernels.target), sizes), sizes);
}

ProgramState::Call ProgramState::prepare(const std::vector<Tensor>& inputs) const {
  require(inputs.size() == graph_.inputs.size(), "inputs: expected {}, found {}",
          graph_.inputs.size(), inputs.size());
  const Tensor& first = inputs.front();
  Call call{.context = Context::of(first, options_.threads, options_.kernels.target)};
  std::vector<Shape> shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor& x = inputs[i];
    const Value& input = graph_.values[graph_.inputs[i]];
    require(x.dtype == input.type.dtype, "{}: expected {}, found {}", input.name,
            to_string(input.type.dtype), to_string(x.dtype));
    require(x.device == first.device && x.device_index == first.device_index,
            "{}: expected it on {}:{} like the first input, found it on {}:{}", input.name,
            to_string(first.device), first.device_index, to_string(x.device), x.device_index);
    require(x.data != nullptr || x.count() == 0, "{}: expected data, found a null pointer",
            input.name);
    shapes.push_back(x.shape);
    call.addresses.inputs.push_back(call.inputs.emplace_back(x.contiguous()).data);
  }
  call.sizes = sizes_for_inputs(graph_, shapes);
  for (const ValueId output : graph_.outputs) {
    const ValueType& type = graph_.values[output].type;
    call.outputs.push_back(call.context.empty(type.dtype, evaluate(type.shape, call.sizes)));
    call.addresses.outputs.push_back(call.outputs.back().data);
  }
  return call;
}

CompiledGraph ProgramState::compile(const Device& device, const Sizes& sizes) const {
  return {graph_,
          device,
          kernels_for(device.kind),
          {.activations = stored_.activations, .filter = options_.kernels, .typical_sizes = sizes}};
}

ProgramState::Loaded& ProgramState::load(const Call& call) {
  const std::shared_ptr<Backend>& backend = call.context.backend();
  if (const auto found = loaded_.find(backend.get()); found != loaded_.end()) return found->second;
  Loaded loaded{Executor(compile(backend->device(), call.sizes), backend, stored_.weights),
                backend->make_event()};
  loaded.last_run->mark(nullptr);
  return loaded_.emplace(backend.get(), std::move(loaded)).first->second;
}

Program::Program(std::shared_ptr<ProgramState> state) : state_(std::move(state)) {}

std::vector<Tensor> Program::run(const std::vector<Tensor>& inputs, void* stream) const {
  return state_->run(inputs, stream);
}

Timing Program::time(const std::vector<Tensor>& inputs, int replays) const {
  return state_->time(inputs, replays);
}

ProgramReport Program::explain(const std::vector<Shape>& inputs, std::string_view target) const {
  return state_->explain(inputs, target);
}

std::vector<Port> Program::inputs() const {
  return ports_of(state_->stored().graph, state_->stored().graph.inputs);
}

std::vector<Port> Program::outputs() const {
  return ports_of(state_->stored().graph, state_->stored().graph.outputs);
}

void Program::save(const std::string& path, const std::string& notes) const {
  state_->save(path, notes);
}

Program Program::load(const std::string& path, const ProgramOptions& options) {
  return Program(std::make_shared<ProgramState>(read_program(path), options));
}

const std::string& Program::notes() const { return state_->stored().notes; }

}  // namespace nybble
