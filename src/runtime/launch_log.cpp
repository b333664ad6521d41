#include "runtime/launch_log.h"

#include <utility>

#include "core/error.h"
#include "core/log.h"

namespace nybble {

LaunchLog LaunchLog::about(const CompiledGraph& compiled, const Instance& instance,
                           const Sizes& sizes) const {
  LaunchLog log = *this;
  if (!compiled.kernel_options().log) return log;
  const Graph& graph = compiled.graph();
  for (const Instance::Step& step : instance.steps()) {
    const Node& node = graph.nodes[step.node];
    const Shape shape = evaluate(graph.values[node.outputs[0]].type.shape, sizes);
    const std::string& plan = step.choice->plan.summary;
    log.entries_.push_back({node.name, text("{} -> {}{}{}", step.choice->kernel->name,
                                            to_string(shape), plan.empty() ? "" : ": ", plan)});
  }
  return log;
}

void LaunchLog::write() {
  for (const auto& [node, launch] : std::exchange(entries_, {})) {
    if (written_->insert(launch).second) warn(text("launched {} (first for {})", launch, node));
  }
}

}  // namespace nybble
