#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "nybble/program.h"
#include "runtime/executor.h"

namespace nybble {

// What the copies of a Program share: its graph, and an executor for each device that it has run
// on.
class ProgramState {
 public:
  ProgramState(Graph graph, std::shared_ptr<const WeightSource> weights,
               const ProgramOptions& options);

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, Stream stream);
  Timing time(const std::vector<Tensor>& inputs, int replays);
  ProgramReport explain(const std::vector<Shape>& inputs, std::string_view target) const;

 private:
  struct Loaded {
    Executor executor;
    // Runs share the executor's arena, so each waits for the last, whatever stream that was on.
    std::unique_ptr<Event> last_run;
  };

  // Checked inputs, and new outputs for them.
  struct Call {
    Context context;
    Sizes sizes;
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    Addresses addresses;
  };

  Call prepare(const std::vector<Tensor>& inputs) const;
  CompiledGraph compile(const Device& device) const;
  Loaded& load(const std::shared_ptr<Backend>& backend);

  Graph graph_;
  std::shared_ptr<const WeightSource> weights_;
  ProgramOptions options_;
  std::mutex mutex_;  // For `loaded_` and all that it holds.
  std::map<const Backend*, Loaded> loaded_;
};

}  // namespace nybble
