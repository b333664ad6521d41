#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/program_file.h"
#include "nybble/program.h"
#include "runtime/executor.h"

namespace nybble {

// What the copies of a Program share: its graph, and an executor for each device that it has run
// on.
class ProgramState {
 public:
  ProgramState(StoredProgram program, const ProgramOptions& options);

  const StoredProgram& stored() const { return stored_; }
  void save(const std::string& path, const std::string& notes) const;

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, Stream stream);
  Timing time(const std::vector<Tensor>& inputs, int replays);
  ProgramReport explain(const std::vector<Shape>& inputs, std::string_view target) const;

 private:
  // A recorded run, on arrays of its own.
  struct Replay {
    std::vector<Tensor> inputs;
    std::vector<Tensor> outputs;
    std::unique_ptr<Recording> recording;
  };

  struct Loaded {
    Executor executor;
    // Runs share the executor's arena, so each waits for the last, whatever stream that was on.
    std::unique_ptr<Event> last_run;
    std::optional<Sizes> last_sizes;
    std::map<Sizes, Replay> replays;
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
  CompiledGraph compile(const Device& device, const Sizes& sizes) const;
  Loaded& load(const Call& call);
  static Replay* find_replay(Loaded& loaded, const Call& call);

  StoredProgram stored_;
  Graph graph_;  // The stored one, simplified.
  ProgramOptions options_;
  std::mutex mutex_;  // For `loaded_` and all that it holds.
  std::map<const Backend*, Loaded> loaded_;
};

}  // namespace nybble
