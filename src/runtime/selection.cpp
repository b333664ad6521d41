#include "runtime/selection.h"

#include <fnmatch.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/log.h"

namespace nybble {
namespace {

// An overlapped kernel is named after its plain twin.
constexpr const char* kOverlapSuffix = ".overlap";

bool matches(const std::string& pattern, const KernelEntry& kernel) {
  return fnmatch(pattern.c_str(), kernel.name.c_str(), 0) == 0;
}

void warn_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> given;
  std::unique_lock lock(mutex);
  const bool is_new = given.insert(message).second;
  lock.unlock();
  if (is_new) warn(message);
}

PlanOrRejection consider(const KernelEntry& kernel, std::span<const KernelEntry> kernels,
                         const Problem& problem, const KernelOptions& filter,
                         const std::vector<WeightUse>* packed) {
  for (const std::string& pattern : filter.excluded) {
    if (matches(pattern, kernel)) return Rejection{text("excluded by '{}'", pattern)};
  }
  if (filter.moe_overlap == MoeOverlap::off && kernel.name.ends_with(kOverlapSuffix)) {
    return Rejection{"moe_overlap is off"};
  }
  if (filter.moe_overlap == MoeOverlap::on &&
      std::ranges::find(kernels, kernel.name + kOverlapSuffix, &KernelEntry::name) !=
          kernels.end()) {
    return Rejection{"moe_overlap is on"};
  }
  PlanOrRejection result = kernel.plan(problem);
  const Plan* plan = std::get_if<Plan>(&result);
  if (plan != nullptr && packed != nullptr && weight_uses(problem, *plan) != *packed) {
    return Rejection{"it needs the weights in another layout than the one chosen at load"};
  }
  for (const auto& [pattern, reason] : problem.device.barred) {
    if (plan == nullptr || !matches(pattern, kernel)) continue;
    warn_once(text("a slower kernel runs, because {}", reason));
    return Rejection{reason};
  }
  return result;
}

[[noreturn]] void fail_to_select(const Problem& problem, std::span<const RejectedKernel> rejected) {
  std::string reasons;
  for (const auto& [kernel, reason] : rejected) {
    reasons += text("{}{}: {}", reasons.empty() ? " (" : "; ", kernel, reason);
  }
  fail("{}: no {} kernel can run it on {}{}{}", problem.node.name, problem.node.op,
       problem.device.name, reasons, reasons.empty() ? "" : ")");
}

}  // namespace

void check_filter(const KernelOptions& filter, std::span<const KernelEntry> kernels,
                  const Graph& graph) {
  const auto runs = [&](const KernelEntry& kernel) {
    return std::ranges::find(graph.nodes, kernel.op, &Node::op) != graph.nodes.end();
  };
  std::string names;
  for (const KernelEntry& kernel : kernels) {
    if (runs(kernel)) names += text("{}{}", names.empty() ? "" : ", ", kernel.name);
  }
  if (!filter.forced.empty()) {
    const auto forced = std::ranges::find(kernels, filter.forced, &KernelEntry::name);
    require(forced != kernels.end(), "no kernel is named '{}' on this device; try one of {}",
            filter.forced, names);
    require(runs(*forced), "{} would never run, since there is no {} op here", forced->name,
            forced->op);
  }
  for (const std::string& pattern : filter.excluded) {
    require(std::ranges::any_of(kernels, [&](const auto& each) { return matches(pattern, each); }),
            "no kernel's name matches '{}' on this device; try one of {}", pattern, names);
  }
}

std::vector<WeightUse> weight_uses(const Problem& problem, const Plan& plan) {
  const auto present = [&](int slot) {
    return slot != kAbsent && problem.weights[slot] != nullptr;
  };
  std::vector<WeightUse> uses;
  for (int slot = 0; slot < std::ssize(problem.weights); ++slot) {
    const bool is_gate =
        std::ranges::find(plan.weights, slot, &WeightUse::gate_slot) != plan.weights.end();
    if (!present(slot) || is_gate) continue;
    const auto named = std::ranges::find(plan.weights, slot, &WeightUse::slot);
    uses.push_back(named != plan.weights.end() ? *named : WeightUse{slot, &dense_layout()});
    if (!present(uses.back().gate_slot)) uses.back().gate_slot = kAbsent;
  }
  return uses;
}

Choice select_kernel(const Problem& problem, std::span<const KernelEntry> kernels,
                     const KernelOptions& filter, const std::vector<WeightUse>* packed) {
  const auto forced = std::ranges::find(kernels, filter.forced, &KernelEntry::name);
  const bool is_forced = forced != kernels.end() && forced->op == problem.node.op;

  Choice choice;
  std::vector<std::pair<const KernelEntry*, double>> slower;
  for (const KernelEntry& kernel : kernels) {
    if (kernel.op != problem.node.op) continue;
    PlanOrRejection result = is_forced && &kernel != &*forced
                                 ? Rejection{forced->name + " was asked for"}
                                 : consider(kernel, kernels, problem, filter, packed);
    Plan* plan = std::get_if<Plan>(&result);
    if (plan == nullptr) {
      choice.rejected.push_back({kernel.name, std::move(std::get<Rejection>(result).reason)});
    } else if (choice.kernel != nullptr && plan->microseconds >= choice.plan.microseconds) {
      slower.emplace_back(&kernel, plan->microseconds);
    } else {
      if (choice.kernel != nullptr) slower.emplace_back(choice.kernel, choice.plan.microseconds);
      choice.kernel = &kernel;
      choice.plan = std::move(*plan);
    }
  }
  if (choice.kernel == nullptr) fail_to_select(problem, choice.rejected);
  for (const auto& [kernel, microseconds] : slower) {
    choice.rejected.push_back(
        {kernel->name, text("no faster: an estimated {:.1f} us against {:.1f}", microseconds,
                            choice.plan.microseconds)});
  }
  return choice;
}

}  // namespace nybble
