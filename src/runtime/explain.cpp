#include "runtime/explain.h"

#include <utility>

#include "graph/weights.h"

namespace nybble {
namespace {

ExplainedWeight explain_weight(const Graph& graph, const PackedWeight& packed, bool shared) {
  const Weight& weight = graph.weights[packed.weight];
  const bool gated = packed.gate != kAbsent;
  return {.name = gated ? joint_name(graph.weights[packed.gate].name, weight.name) : weight.name,
          .format = weight.format,
          .encoding = to_string(weight.encoding),
          .shape = {weight.matrices, gated ? 2 * weight.rows : weight.rows, weight.columns},
          .layout = std::string(packed.layout->name()),
          .bytes = packed.bytes,
          .shared = shared};
}

}  // namespace

Explanation explain(const CompiledGraph& compiled, const Sizes& sizes) {
  const Graph& graph = compiled.graph();
  Schedule schedule = compiled.schedule(sizes);
  Explanation result{.device = compiled.device(),
                     .activations = compiled.activations(),
                     .weight_bytes = compiled.weight_bytes(),
                     .activation_bytes = schedule.memory.arena_bytes + schedule.counter_bytes,
                     .state_unit_bytes = state_unit_bytes(graph)};
  std::vector<bool> seen(compiled.packed_weights().size());
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    Choice& choice = schedule.choices[index];
    if (choice.kernel == nullptr) continue;
    ExplainedNode explained{.name = node.name,
                            .op = node.op,
                            .kernel = choice.kernel->name,
                            .summary = std::move(choice.plan.summary),
                            .microseconds = choice.plan.microseconds,
                            .rejected = std::move(choice.rejected)};
    for (const ValueId output : node.outputs) {
      explained.outputs.push_back(evaluate(graph.values[output].type.shape, sizes));
    }
    for (size_t slot = 0; slot < node.weights.size(); ++slot) {
      const int32_t array = compiled.packed_index(index, slot);
      if (array == kAbsent) continue;
      explained.weights.push_back(
          explain_weight(graph, compiled.packed_weights()[array], seen[array]));
      seen[array] = true;
    }
    result.nodes.push_back(std::move(explained));
  }
  return result;
}

}  // namespace nybble
