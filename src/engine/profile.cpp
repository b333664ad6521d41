#include "engine/profile.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "graph/ops/moe.h"

namespace nybble::engine {
namespace {

int64_t count_experts(const float* router_logits, int64_t rows, int64_t experts, int64_t top_k) {
  std::set<int64_t> used;
  std::vector<int64_t> order(experts);
  for (int64_t row = 0; row < rows; ++row) {
    const float* logits = router_logits + row * experts;
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return logits[a] > logits[b]; });
    used.insert(order.begin(), order.begin() + top_k);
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
  };
  const Graph& graph = executor.graph();
  std::vector<Seen> launches;
  const auto observe = [&](size_t index, const LaunchArgs& args) {
    Seen& seen = launches.emplace_back(Seen{.node = &graph.nodes[index]});
    if (!seen.node->is<MoeOp>()) return;
    seen.experts = graph.values[seen.node->inputs[MoeOp::kRouterLogits]].type.shape.back().factor;
    const int64_t bytes = rows * seen.experts * size_of(DType::f32);
    seen.router_logits = backend.allocate_staging(bytes);
    backend.copy(seen.router_logits.get(), args.inputs[MoeOp::kRouterLogits], bytes, stream);
  };
  const std::vector<KernelRun> runs = executor.profile(sizes, addresses, stream, observe);

  std::vector<OpTime> times;
  for (size_t i = 0; i < launches.size(); ++i) {
    const auto& [node, experts, logits] = launches[i];
    OpTime& time = times.emplace_back(OpTime{.name = node->name,
                                             .op = node->op,
                                             .kernel = runs.at(i).kernel,
                                             .microseconds = runs.at(i).seconds * 1e6});
    if (!logits) continue;
    time.experts_used = count_experts(reinterpret_cast<const float*>(logits.get()), rows, experts,
                                      node->as<MoeOp>().top_k);
  }
  return times;
}

}  // namespace nybble::engine
