#include "runtime/instance.h"

#include <utility>

#include "core/error.h"
#include "core/numeric.h"
#include "graph/op.h"
#include "graph/ops/constant.h"

namespace nybble {
namespace {

constexpr uintptr_t kOperandAlignment = 16;

void launch_nothing(const Plan& /*plan*/, const LaunchArgs& /*args*/) {}

// The spare memory that an array takes.
int64_t stand_in_bytes(const void* address, int64_t bytes) {
  const bool aligned = reinterpret_cast<uintptr_t>(address) % kOperandAlignment == 0;
  return aligned ? 0 : round_up(bytes, kBufferAlignment);
}

template <class Ports, class Pointers>
int64_t check_ports(const char* kind, const Ports& ports, const Pointers& addresses) {
  require(addresses.size() == ports.size(), "expected {} {}, found {}", ports.size(), kind,
          addresses.size());
  int64_t spare = 0;
  for (size_t i = 0; i < ports.size(); ++i) {
    require(addresses[i] != nullptr || ports[i].bytes == 0,
            "{}: expected {} bytes, found a null pointer", ports[i].name, ports[i].bytes);
    spare += stand_in_bytes(addresses[i], ports[i].bytes);
  }
  return spare;
}

}  // namespace

Instance::Instance(const CompiledGraph& compiled, std::shared_ptr<const Schedule> schedule,
                   std::shared_ptr<Backend> backend, Resources resources,
                   std::span<const std::byte* const> weight_addresses)
    : schedule_(std::move(schedule)),
      backend_(std::move(backend)),
      resources_(std::move(resources)) {
  const Graph& graph = compiled.graph();
  const std::vector<Place>& places = schedule_->memory.values;
  const auto port = [&](ValueId id) {
    return Port{graph.values[id].name, schedule_->value_bytes[id], places[id]};
  };
  for (const ValueId id : graph.inputs) inputs_.push_back(port(id));
  for (const ValueId id : graph.outputs) outputs_.push_back(port(id));

  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const Choice& choice = schedule_->choices[index];
    if (node.is<ConstantOp>()) {
      constants_.resize(graph.nodes.size());
      constants_[index] = weight_addresses[compiled.packed_index(index, ConstantOp::kValues)];
    }
    if (choice.kernel == nullptr) continue;
    LaunchArgs args{.state = resources_.state.pool(index),
                    .workspace = address_of(schedule_->memory.workspaces[index])};
    require(args.state != nullptr || state_need(node).kind == StateKind::none,
            "{}: its state has not been allocated", node.name);
    if (choice.plan.counter_bytes > 0) {
      args.counters = resources_.counters.get() + schedule_->counter_offsets[index];
    }
    for (const ValueId id : node.inputs) {
      args.inputs.push_back(id == kAbsent ? nullptr
                                          : argument(places[id], false, args.inputs.size()));
    }
    for (const ValueId id : node.outputs) {
      args.outputs.push_back(argument(places[id], true, args.outputs.size()));
    }
    args.outputs.resize(find_op(node.op).outputs);
    for (size_t slot = 0; slot < node.weights.size(); ++slot) {
      const int32_t array = compiled.packed_index(index, slot);
      args.weights.push_back(array == kAbsent ? nullptr : weight_addresses[array]);
    }
    const Launch launch =
        choice.absorbed ? launch_nothing : backend_->find_launch(choice.kernel->name);
    steps_.push_back({index, &choice, launch, std::move(args)});
  }
}

int64_t Instance::spare_bytes(const Addresses& addresses) const {
  return check_ports("inputs", inputs_, addresses.inputs) +
         check_ports("outputs", outputs_, addresses.outputs);
}

void Instance::bind(const Addresses& addresses, Memory spare) {
  resources_.spare = std::move(spare);
  std::byte* next_spare = resources_.spare.get();
  const auto place = [&](Port& port, const void* given) {
    const int64_t bytes = stand_in_bytes(given, port.bytes);
    port.address = bytes == 0 ? const_cast<void*>(given) : next_spare;
    next_spare += bytes;
  };
  const auto add_copy = [](std::vector<Copy>& copies, const Copy& copy) {
    if (copy.to != copy.from && copy.bytes > 0) copies.push_back(copy);
  };

  copies_before_.clear();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    place(inputs_[i], addresses.inputs[i]);
    add_copy(copies_before_, {inputs_[i].address, addresses.inputs[i], inputs_[i].bytes});
  }
  copies_after_.clear();
  for (size_t i = 0; i < outputs_.size(); ++i) {
    place(outputs_[i], addresses.outputs[i]);
    add_copy(copies_after_,
             {addresses.outputs[i], address_of(outputs_[i].source), outputs_[i].bytes});
  }
  for (const Patch& patch : patches_) {
    LaunchArgs& args = steps_[patch.step].args;
    if (patch.is_output) {
      args.outputs[patch.position] = address_of(patch.place);
    } else {
      args.inputs[patch.position] = address_of(patch.place);
    }
  }
}

void Instance::enqueue(Stream stream) {
  enqueue(stream,
          [this](const Step& step) { backend_->run(step.launch, step.choice->plan, step.args); });
}

void Instance::enqueue(Stream stream, const std::function<void(const Step&)>& launch) {
  for (const Copy& copy : copies_before_) backend_->copy(copy.to, copy.from, copy.bytes, stream);
  const LaunchArgs* absorbed = nullptr;
  for (Step& step : steps_) {
    step.args.stream = stream;
    step.args.absorbed = std::exchange(absorbed, step.choice->absorbed ? &step.args : nullptr);
    step.args.communicator = resources_.communicator.get();
    launch(step);
  }
  for (const Copy& copy : copies_after_) backend_->copy(copy.to, copy.from, copy.bytes, stream);
}

void* Instance::address_of(const Place& place) const {
  switch (place.region) {
    case Place::Region::arena:
      return resources_.arena.get() + place.at;
    case Place::Region::input:
      return inputs_[place.at].address;
    case Place::Region::output:
      return outputs_[place.at].address;
    case Place::Region::constant:
      return const_cast<std::byte*>(constants_[place.at]);
    default:
      return nullptr;
  }
}

// An argument of the step that is being added.
void* Instance::argument(const Place& place, bool is_output, size_t position) {
  if (place.region == Place::Region::input || place.region == Place::Region::output) {
    patches_.push_back({steps_.size(), is_output, position, place});
  }
  return address_of(place);
}

}  // namespace nybble
