#include "runtime/compiled_graph.h"

#include <algorithm>
#include <deque>
#include <map>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/numeric.h"
#include "graph/op.h"
#include "graph/passes/passes.h"
#include "runtime/packing.h"

namespace nybble {
namespace {

ActivationMode resolve_activations(const CompileOptions& options, DeviceKind device) {
  const bool on_cpu = device == DeviceKind::cpu;
  switch (options.activations) {
    case ActivationMode::automatic:
      return on_cpu && options.language_model ? ActivationMode::int8 : ActivationMode::full;
    case ActivationMode::checkpoint:  // What it declares is in the graph, as quantize ops.
      return ActivationMode::full;
    default:
      require(!on_cpu || options.activations != ActivationMode::fp8,
              "activations: 'fp8' needs a GPU; on the CPU use 'int8', 'auto' or 'full'");
      return options.activations;
  }
}

std::vector<Operand> operands(const Graph& graph, std::span<const ValueId> ids, size_t positions,
                              const Sizes& sizes) {
  std::vector<Operand> result(std::max(ids.size(), positions), {.present = false});
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == kAbsent) continue;
    const ValueType& type = graph.values[ids[i]].type;
    result[i] = {.dtype = type.dtype, .shape = evaluate(type.shape, sizes)};
  }
  return result;
}

const Weight* find_weight(const Graph& graph, WeightId id) {
  return id == kAbsent ? nullptr : &graph.weights[id];
}

bool has_kernel(const Problem& problem, std::span<const KernelEntry> kernels,
                const KernelOptions& filter) {
  try {
    select_kernel(problem, kernels, filter);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Problem make_problem(const Graph& graph, const Node& node, const Sizes& sizes, const Device& device,
                     ActivationMode activations) {
  Problem problem{.node = node,
                  .device = device,
                  .activations = activations,
                  .inputs = operands(graph, node.inputs, 0, sizes),
                  .outputs = operands(graph, node.outputs, find_op(node.op).outputs, sizes),
                  .sizes = sizes};
  for (const WeightId id : node.weights) problem.weights.push_back(find_weight(graph, id));
  return problem;
}

PackedWeight packed_weight(const Graph& graph, const Node& node, const WeightUse& use) {
  const WeightId weight = node.weights[use.slot];
  const WeightId gate = use.gate_slot == kAbsent ? kAbsent : node.weights[use.gate_slot];
  return {.weight = weight,
          .gate = gate,
          .layout = use.layout,
          .bytes = Packing(*use.layout, graph.weights[weight], find_weight(graph, gate)).bytes()};
}

int64_t total_bytes(std::span<const PackedWeight> packed) {
  int64_t total = 0;
  for (const PackedWeight& array : packed) total += round_up(array.bytes, kBufferAlignment);
  return total;
}

CompiledGraph::CompiledGraph(Graph graph, Device device, std::span<const KernelEntry> kernels,
                             CompileOptions options)
    : graph_(std::move(graph)),
      device_(std::move(device)),
      kernels_(kernels),
      activations_(resolve_activations(options, device_.kind)),
      filter_(std::move(options.filter)) {
  run_passes(graph_, device_.compute_dtype());
  if (options.typical_sizes.empty()) options.typical_sizes.assign(graph_.symbols.size(), 1);
  check(options.typical_sizes);
  if (device_.kind != DeviceKind::cpu && !options.language_model) {
    fuse_rounding(graph_, [&](const Node& node) {
      const Problem problem =
          make_problem(graph_, node, options.typical_sizes, device_, activations_);
      return has_kernel(problem, kernels_, filter_);
    });
  }
  check_filter(filter_, kernels_, graph_);
  settle_layouts(options.typical_sizes);
}

void CompiledGraph::settle_layouts(const Sizes& sizes) {
  std::map<std::tuple<WeightId, WeightId, const Layout*>, int32_t> indices;
  for (const Node& node : graph_.nodes) {
    std::vector<WeightUse>& uses = uses_.emplace_back();
    std::vector<int32_t>& node_indices = packed_indices_.emplace_back(node.weights.size(), kAbsent);
    const Problem problem = make_problem(graph_, node, sizes, device_, activations_);
    uses = weight_uses(
        problem, find_op(node.op).view ? Plan{} : select_kernel(problem, kernels_, filter_).plan);
    for (const WeightUse& use : uses) {
      const PackedWeight array = packed_weight(graph_, node, use);
      const auto [known, is_new] =
          indices.try_emplace({array.weight, array.gate, array.layout}, packed_.size());
      if (is_new) packed_.push_back(array);
      node_indices[use.slot] = known->second;
    }
  }
}

void CompiledGraph::check(const Sizes& sizes) const {
  require(sizes.size() == graph_.symbols.size(), "expected {} sizes, found {}",
          graph_.symbols.size(), sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(sizes[i] >= 0, "{}: expected at least 0, found {}", graph_.symbols[i], sizes[i]);
  }
}

std::vector<Choice> CompiledGraph::choose_kernels(const Sizes& sizes,
                                                  std::span<const int64_t> value_bytes) const {
  std::vector<Choice> choices(graph_.nodes.size());
  std::deque<Problem> problems;
  for (size_t index = 0; index < choices.size(); ++index) {
    const Node& node = graph_.nodes[index];
    if (find_op(node.op).view || value_bytes[node.outputs[0]] == 0) continue;
    Problem problem = make_problem(graph_, node, sizes, device_, activations_);
    // A kernel that was asked for by name runs, so nothing may take its work.
    Choice* previous = index > 0 ? &choices[index - 1] : nullptr;
    if (previous != nullptr && previous->kernel != nullptr &&
        previous->kernel->name != filter_.forced) {
      problem.previous = &problems.back();
      problem.previous_plan = &previous->plan;
    }
    const Choice& choice = choices[index] =
        select_kernel(problems.emplace_back(std::move(problem)), kernels_, filter_, &uses_[index]);
    if (previous != nullptr && choice.plan.absorbs_previous) {
      *previous = {.kernel = choice.kernel,
                   .plan = {.summary = "inside the next node's launch"},
                   .absorbed = true};
    }
  }
  return choices;
}

Schedule CompiledGraph::schedule(const Sizes& sizes) const {
  check(sizes);
  Schedule schedule;
  for (const Value& value : graph_.values) {
    schedule.value_bytes.push_back(element_count(evaluate(value.type.shape, sizes)) *
                                   size_of(value.type.dtype));
  }
  schedule.choices = choose_kernels(sizes, schedule.value_bytes);
  std::vector<NodeNeeds> needs;
  for (const Choice& choice : schedule.choices) {
    needs.push_back({choice.plan.workspace_bytes, choice.absorbed});
    // No two nodes share counters, so a kernel may start while the one before it is finishing.
    schedule.counter_offsets.push_back(schedule.counter_bytes);
    schedule.counter_bytes += round_up(choice.plan.counter_bytes, kBufferAlignment);
  }
  schedule.memory = plan_memory(graph_, schedule.value_bytes, needs);
  return schedule;
}

}  // namespace nybble
