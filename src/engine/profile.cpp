#include "engine/profile.h"

#include <set>
#include <span>

#include "graph/ops/moe.h"

namespace nybble::engine {
namespace {

int64_t count_experts(const MoeOp& op, const Memory& router_logits, const Memory& choice_bias,
                      int64_t rows, int64_t experts) {
  const auto floats = [](const Memory& memory) {
    return reinterpret_cast<const float*>(memory.get());
  };
  std::set<int64_t> used;
  for (int64_t row = 0; row < rows; ++row) {
    const std::span logits(floats(router_logits) + row * experts, experts);
    for (const Route& route : route_token(op, logits, floats(choice_bias)))
      used.insert(route.expert);
  }
  return std::ssize(used);
}

}  // namespace

std::vector<OpTime> profile_run(Executor& executor, Backend& backend, const Sizes& sizes,
                                const Addresses& addresses, int64_t rows, Stream stream) {
  struct Seen {
    const Node* node = nullptr;
    int64_t experts = 0;
    Memory router_logits;
    Memory choice_bias;
  };
  const Graph& graph = executor.graph();
  std::vector<Seen> launches;
  const auto fetch = [&](const void* floats, int64_t count) {
    if (floats == nullptr) return Memory();
    Memory copy = backend.allocate_staging(count * size_of(DType::f32));
    backend.copy(copy.get(), floats, count * size_of(DType::f32), stream);
    return copy;
  };
  const auto observe = [&](size_t index, const LaunchArgs& args) {
    Seen& seen = launches.emplace_back(Seen{.node = &graph.nodes[index]});
    if (!seen.node->is<MoeOp>()) return;
    seen.experts = graph.values[seen.node->inputs[MoeOp::kRouterLogits]].type.shape.back().factor;
    seen.router_logits = fetch(args.inputs[MoeOp::kRouterLogits], rows * seen.experts);
    seen.choice_bias = fetch(args.weights[MoeOp::kChoiceBias], seen.experts);
  };
  const std::vector<KernelRun> runs = executor.profile(sizes, addresses, stream, observe);

  std::vector<OpTime> times;
  for (size_t i = 0; i < launches.size(); ++i) {
    const auto& [node, experts, logits, bias] = launches[i];
    OpTime& time = times.emplace_back(OpTime{.name = node->name,
                                             .op = node->op,
                                             .kernel = runs.at(i).kernel,
                                             .microseconds = runs.at(i).seconds * 1e6});
    if (!logits) continue;
    time.experts_used = count_experts(node->as<MoeOp>(), logits, bias, rows, experts);
  }
  return times;
}

}  // namespace nybble::engine
