#include "nybble/program.h"

#include <utility>

#include "api/devices.h"
#include "api/program_state.h"
#include "api/reports.h"
#include "core/error.h"

namespace nybble {

ProgramState::ProgramState(Graph graph, std::shared_ptr<const WeightSource> weights,
                           const ProgramOptions& options)
    : graph_(std::move(graph)), weights_(std::move(weights)), options_(options) {}

std::vector<Tensor> ProgramState::run(const std::vector<Tensor>& inputs, Stream stream) {
  Call call = prepare(inputs);
  const std::scoped_lock lock(mutex_);
  Loaded& loaded = load(call.context.backend());
  loaded.last_run->precede(stream);
  loaded.executor.run(call.sizes, call.addresses, stream);
  loaded.last_run->mark(stream);
  return std::move(call.outputs);
}

Timing ProgramState::time(const std::vector<Tensor>& inputs, int replays) {
  require(replays >= 1, "replays: expected at least 1, found {}", replays);
  Call call = prepare(inputs);
  Backend& backend = *call.context.backend();
  const std::scoped_lock lock(mutex_);
  Loaded& loaded = load(call.context.backend());
  loaded.last_run->wait();

  const std::shared_ptr<void> stream = backend.make_stream();
  const std::unique_ptr<Recording> recording = loaded.executor.record(call.sizes, call.addresses);
  // All replays are queued before any is waited for, so the host's delays stay out of the times.
  std::vector<std::unique_ptr<Event>> ends;
  for (int i = 0; i <= replays; ++i) {
    ends.push_back(backend.make_event());
    recording->replay(stream.get());
    ends.back()->mark(stream.get());
  }
  Timing timing{.outputs = std::move(call.outputs)};
  for (int i = 0; i < replays; ++i) timing.seconds.push_back(ends[i + 1]->seconds_since(*ends[i]));
  return timing;
}

ProgramReport ProgramState::explain(const std::vector<Shape>& inputs,
                                    std::string_view target) const {
  const Sizes sizes = sizes_for_inputs(graph_, inputs);
  return report_program(compile(describe_device(target, options_.threads, options_.kernels.target)),
                        sizes);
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

CompiledGraph ProgramState::compile(const Device& device) const {
  return {graph_,
          device,
          kernels_for(device.kind),
          {.activations = options_.activations, .filter = options_.kernels}};
}

ProgramState::Loaded& ProgramState::load(const std::shared_ptr<Backend>& backend) {
  if (const auto found = loaded_.find(backend.get()); found != loaded_.end()) return found->second;
  Loaded loaded{Executor(compile(backend->device()), backend, weights_), backend->make_event()};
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

}  // namespace nybble
