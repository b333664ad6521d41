#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backend.h"
#include "runtime/compiled_graph.h"
#include "runtime/state.h"
#include "runtime/weight_loader.h"

namespace nybble {

// Device addresses of a graph's inputs and outputs, in the graph's order. The arrays are contiguous
// and no output overlaps another array. An empty array may be null. An array that is not aligned to
// 16 bytes costs a copy.
struct Addresses {
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
};

struct KernelRun {
  std::string node;
  std::string kernel;
  double seconds = 0;  // Only from `profile`.
};

// A compiled graph on an open device, with its weights loaded.
//
// All runs and replays share one arena, so they must not overlap: call from one thread at a time,
// and order different streams with events.
class Executor {
 public:
  // Loads the weights. `source` may be null if the graph has none, and is not kept.
  Executor(CompiledGraph compiled, std::shared_ptr<Backend> backend,
           std::shared_ptr<const WeightSource> source, const LoadProgress& progress = {});
  Executor(Executor&&) noexcept;
  Executor& operator=(Executor&&) noexcept;
  ~Executor();

  const CompiledGraph& compiled() const;
  const Graph& graph() const { return compiled().graph(); }

  // Needed before the first run of a graph with state.
  void allocate_state(const StateAmounts& units);

  // Without it, collectives get zeros from the other ranks.
  void connect(std::shared_ptr<Communicator> communicator);

  // Grows the arena to hold a run at these sizes, as the first run at new sizes otherwise
  // does. Reserve the largest sizes first, and steps allocate no device memory.
  void reserve(const Sizes& sizes);

  // Puts the graph's kernels on the stream. The plans for the most recent sizes are cached.
  void run(const Sizes& sizes, const Addresses& addresses, Stream stream);

  // A run that can be replayed. It keeps its plan, the weights, the arena and the state alive,
  // whatever happens to the executor afterwards.
  std::unique_ptr<Recording> record(const Sizes& sizes, const Addresses& addresses);

  // The launches of a run at these sizes, in order.
  std::vector<KernelRun> kernels(const Sizes& sizes);

  // Runs once, with events around each launch, and waits. `observe` is called before each launch,
  // when its inputs are on the stream, with the index of its node in graph().
  using Observer = std::function<void(size_t node, const LaunchArgs& args)>;
  std::vector<KernelRun> profile(const Sizes& sizes, const Addresses& addresses, Stream stream,
                                 const Observer& observe = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nybble
