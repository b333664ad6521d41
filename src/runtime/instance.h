#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/executor.h"

namespace nybble {

// The device memory that launches refer to. Copies share it.
struct Resources {
  Memory weights;
  StatePools state;
  Memory arena;
  Memory counters;
  Memory spare;  // Stands in for the caller's unaligned arrays.
  std::shared_ptr<Communicator> communicator;
};

// A graph's launches at concrete sizes, with every address filled in but the caller's. A copy can
// be bound to other addresses. Each keeps alive all that it refers to.
class Instance {
 public:
  struct Step {
    size_t node;
    const Choice* choice;
    Launch launch;
    LaunchArgs args;
  };

  Instance(const CompiledGraph& compiled, std::shared_ptr<const Schedule> schedule,
           std::shared_ptr<Backend> backend, Resources resources,
           std::span<const std::byte* const> weight_addresses);

  const std::vector<Step>& steps() const { return steps_; }

  // Checks the addresses, and gives the size of the spare memory that `bind` needs for them.
  int64_t spare_bytes(const Addresses& addresses) const;
  void bind(const Addresses& addresses, Memory spare);

  void enqueue(Stream stream);
  // The same, with `launch` making each launch.
  void enqueue(Stream stream, const std::function<void(const Step&)>& launch);

 private:
  // One of the graph's inputs or outputs.
  struct Port {
    std::string name;
    int64_t bytes;
    Place source;             // Where the graph has the value.
    void* address = nullptr;  // The caller's, or a stand-in.
  };
  // An argument of a step that is a port.
  struct Patch {
    size_t step;
    bool is_output;
    size_t position;
    Place place;
  };
  struct Copy {
    void* to;
    const void* from;
    int64_t bytes;
  };

  void* address_of(const Place& place) const;
  void* argument(const Place& place, bool is_output, size_t position);

  std::shared_ptr<const Schedule> schedule_;
  std::shared_ptr<Backend> backend_;
  Resources resources_;
  std::vector<Step> steps_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  std::vector<const std::byte*> constants_;  // By node.
  std::vector<Patch> patches_;
  std::vector<Copy> copies_before_;
  std::vector<Copy> copies_after_;
};

}  // namespace nybble
