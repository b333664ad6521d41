#include "runtime/executor.h"

#include <algorithm>
#include <list>
#include <utility>

#include "core/error.h"
#include "runtime/allocate.h"
#include "runtime/instance.h"
#include "runtime/launch_log.h"

namespace nybble {
namespace {

constexpr size_t kCachedInstances = 64;

// A back end may drop the function that it has recorded, and with it what that function owns.
class OwningRecording final : public Recording {
 public:
  OwningRecording(Instance instance, LaunchLog log, Backend& backend)
      : instance_(std::move(instance)),
        log_(std::move(log)),
        recording_(backend.record([this](Stream stream) { instance_.enqueue(stream); })) {}

  void replay(Stream stream) override {
    log_.write();
    recording_->replay(stream);
  }

 private:
  Instance instance_;
  LaunchLog log_;
  std::unique_ptr<Recording> recording_;
};

}  // namespace

struct Executor::State {
  CompiledGraph compiled;
  std::shared_ptr<Backend> backend;
  std::vector<const std::byte*> weight_addresses;
  Resources resources;
  int64_t arena_bytes = 0;
  int64_t counter_bytes = 0;
  int64_t spare_bytes = 0;
  std::list<std::pair<Sizes, Instance>> instances;  // The most recently used comes first.
  LaunchLog log;

  // Returns whether the memory was replaced. The old block goes first, unless a recording holds it.
  bool grow(Memory& memory, int64_t& held_bytes, int64_t bytes) const {
    if (bytes <= held_bytes) return false;
    memory = nullptr;
    held_bytes = 0;
    memory = allocate_or_refuse(*backend, bytes, "the activations");
    held_bytes = bytes;
    return true;
  }

  void make_room(const Schedule& schedule) {
    // Cached instances would keep the smaller arena alive.
    if (schedule.memory.arena_bytes > arena_bytes) instances.clear();
    grow(resources.arena, arena_bytes, schedule.memory.arena_bytes);
    if (grow(resources.counters, counter_bytes, schedule.counter_bytes)) {
      const std::shared_ptr<void> stream = backend->make_stream();
      backend->fill(resources.counters.get(), 0, counter_bytes, stream.get());
      backend->synchronize(stream.get());
    }
  }

  Instance& instance_for(const Sizes& sizes) {
    const auto cached = std::ranges::find(instances, sizes, &std::pair<Sizes, Instance>::first);
    if (cached != instances.end()) {
      instances.splice(instances.begin(), instances, cached);
    } else {
      auto schedule = std::make_shared<const Schedule>(compiled.schedule(sizes));
      make_room(*schedule);
      instances.emplace_front(
          sizes, Instance(compiled, std::move(schedule), backend, resources, weight_addresses));
      if (instances.size() > kCachedInstances) instances.pop_back();
    }
    return instances.front().second;
  }

  Instance& bound_instance(const Sizes& sizes, const Addresses& addresses) {
    Instance& instance = instance_for(sizes);
    grow(resources.spare, spare_bytes, instance.spare_bytes(addresses));
    instance.bind(addresses, resources.spare);
    return instance;
  }

  // On the CPU a recording costs nothing, and its launches share one team of threads.
  void submit(Stream stream, const std::function<void(Stream)>& enqueue) const {
    if (compiled.device().kind == DeviceKind::cpu) {
      backend->record(enqueue)->replay(stream);
    } else {
      enqueue(stream);
    }
  }
};

Executor::Executor(CompiledGraph compiled, std::shared_ptr<Backend> backend,
                   std::shared_ptr<const WeightSource> source, const LoadProgress& progress) {
  require(compiled.device().kind == backend->device().kind,
          "the graph was compiled for {}, but the device is {}", to_string(compiled.device().kind),
          to_string(backend->device().kind));
  LoadedWeights weights = load_weights(compiled.graph().weights, compiled.packed_weights(),
                                       std::move(source), *backend, progress);
  state_ =
      std::make_unique<State>(std::move(compiled), std::move(backend), std::move(weights.addresses),
                              Resources{.weights = std::move(weights.memory)});
}

Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;
Executor::~Executor() = default;

const CompiledGraph& Executor::compiled() const { return state_->compiled; }

void Executor::allocate_state(const StateAmounts& units) {
  state_->instances.clear();
  state_->resources.state = {};
  state_->resources.state = StatePools(graph(), units, *state_->backend);
}

void Executor::connect(std::shared_ptr<Communicator> communicator) {
  state_->instances.clear();
  state_->resources.communicator = std::move(communicator);
}

void Executor::reserve(const Sizes& sizes) { state_->make_room(compiled().schedule(sizes)); }

void Executor::run(const Sizes& sizes, const Addresses& addresses, Stream stream) {
  Instance& instance = state_->bound_instance(sizes, addresses);
  state_->log.about(compiled(), instance, sizes).write();
  state_->submit(stream, [&](Stream on) { instance.enqueue(on); });
}

std::unique_ptr<Recording> Executor::record(const Sizes& sizes, const Addresses& addresses) {
  const Instance& instance = state_->bound_instance(sizes, addresses);
  return std::make_unique<OwningRecording>(instance, state_->log.about(compiled(), instance, sizes),
                                           *state_->backend);
}

std::vector<KernelRun> Executor::kernels(const Sizes& sizes) {
  std::vector<KernelRun> runs;
  for (const Instance::Step& step : state_->instance_for(sizes).steps()) {
    runs.push_back({.node = graph().nodes[step.node].name, .kernel = step.choice->kernel->name});
  }
  return runs;
}

std::vector<KernelRun> Executor::profile(const Sizes& sizes, const Addresses& addresses,
                                         Stream stream, const Observer& observe) {
  std::vector<KernelRun> runs = kernels(sizes);
  std::vector<std::unique_ptr<Event>> events(2 * runs.size());
  std::ranges::generate(events, [&] { return state_->backend->make_event(); });
  size_t marked = 0;
  const auto timed_launch = [&](const Instance::Step& step) {
    if (observe) observe(step.node, step.args);
    events[marked++]->mark(stream);
    state_->backend->run(step.launch, step.choice->plan, step.args);
    events[marked++]->mark(stream);
  };
  Instance& instance = state_->bound_instance(sizes, addresses);
  state_->log.about(compiled(), instance, sizes).write();
  state_->submit(stream, [&](Stream on) { instance.enqueue(on, timed_launch); });
  state_->backend->synchronize(stream);
  for (size_t i = 0; i < runs.size(); ++i) {
    runs[i].seconds = events[2 * i + 1]->seconds_since(*events[2 * i]);
  }
  return runs;
}

}  // namespace nybble
