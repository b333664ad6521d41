#pragma once

// What a kernel tells the runtime, and what it is given. Selection and launch share one Plan.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

#include "graph/graph.h"
#include "nybble/options.h"
#include "runtime/device.h"
#include "runtime/layout.h"

namespace nybble {

struct Operand {
  DType dtype = DType::f32;
  Shape shape;
  bool present = true;

  int64_t count() const { return element_count(shape); }
  int64_t columns() const { return shape.empty() ? 1 : shape.back(); }
  int64_t rows() const { return columns() == 0 ? 0 : count() / columns(); }
};

struct Plan;

// One node at concrete sizes. Inputs and weights have every position that the op names; an absent
// weight is null. A node whose outputs are empty is planned, for its layouts, but never launched.
struct Problem {
  const Node& node;
  const Device& device;
  ActivationMode activations = ActivationMode::full;  // Never `automatic`.
  std::vector<Operand> inputs;
  std::vector<const Weight*> weights;
  std::vector<Operand> outputs;
  std::vector<int64_t> sizes;  // Of the graph's symbols.
  // The node that is launched just before this one, and its plan, if there is one to build on.
  const Problem* previous = nullptr;
  const Plan* previous_plan = nullptr;
};

// Asks for the weight at position `slot` in a layout. If the weight at `gate_slot` is present, the
// two are interleaved into one array.
struct WeightUse {
  int slot = 0;
  const Layout* layout = nullptr;
  int gate_slot = kAbsent;

  bool operator==(const WeightUse&) const = default;
};

struct Plan {
  double microseconds = 0;  // Estimated; the lowest wins.
  std::string summary;      // Tiles and grid, for `explain`.
  // Must not depend on the inputs' sizes: one packed copy serves them all. A present weight that is
  // not named here comes in the dense layout.
  std::vector<WeightUse> weights;
  int64_t workspace_bytes = 0;    // Scratch, which holds anything at the start.
  int64_t counter_bytes = 0;      // Scratch that is zero at the start, and must be left so.
  bool absorbs_previous = false;  // The launch also does the work of `Problem::previous`.
  // The shared memory that the last launch holds on every multiprocessor, if it runs on all.
  int64_t resident_bytes = 0;
  std::vector<std::byte> parameter_bytes;

  // The kernel's own decisions, as any trivially copyable struct.
  template <class T>
  void set_parameters(const T& parameters) {
    static_assert(std::is_trivially_copyable_v<T>);
    parameter_bytes.resize(sizeof(T));
    std::memcpy(parameter_bytes.data(), &parameters, sizeof(T));
  }
  template <class T>
  T parameters() const {
    T result;
    std::memcpy(&result, parameter_bytes.data(), sizeof(T));
    return result;
  }
};

struct Rejection {
  std::string reason;
};

using PlanOrRejection = std::variant<Plan, Rejection>;

using Stream = void*;  // A cudaStream_t; unused on the CPU.

class Communicator;

// Device addresses, by the op's positions; null where absent. Inputs and outputs are aligned to 16
// bytes and the rest to 256. No output overlaps an input.
struct LaunchArgs {
  std::vector<const void*> inputs;
  std::vector<const void*> weights;  // An interleaved pair is at `slot`; its gate_slot is null.
  std::vector<void*> outputs;
  void* state = nullptr;  // The node's own pool of pages or slots.
  void* workspace = nullptr;
  void* counters = nullptr;
  Stream stream = nullptr;
  const LaunchArgs* absorbed = nullptr;  // The previous node's, if the plan absorbs it.
  Communicator* communicator = nullptr;  // Null for a rank that runs alone.
};

// Allocates nothing and, on a GPU, only enqueues work, so that it can be recorded.
using Launch = void (*)(const Plan& plan, const LaunchArgs& args);

// Plain C++ on every back end. The back end finds the launch by the entry's name.
struct KernelEntry {
  std::string name;  // "cuda.linear.stream"
  std::string op;
  PlanOrRejection (*plan)(const Problem& problem);
};

}  // namespace nybble
