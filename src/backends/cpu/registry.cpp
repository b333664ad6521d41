#include "backends/cpu/registry.h"

#include <utility>
#include <vector>

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/collectives.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/latent_heads.h"
#include "core/error.h"

namespace nybble::cpu {
namespace {

template <auto kPlanner, size_t kSet>
PlanOrRejection plan_with_set(const Problem& problem) {
  const InstructionSet& set = kInstructionSets[kSet];
  if ((problem.device.instruction_sets >> kSet & 1) == 0) {
    return Rejection{text("the processor lacks {}", set.requirement)};
  }
  return kPlanner(problem, set);
}

struct Registry {
  std::vector<KernelEntry> entries;
  std::vector<Launch> launches;

  Registry() {
    add_for_each_set<plan_linear>("linear", launch_linear);
    add_for_each_set<plan_moe>("moe", launch_moe);
    add_for_each_set<plan_attention>("attention", launch_attention);
    add_for_each_set<plan_recurrent>("recurrent", launch_recurrent);
    add_for_each_set<plan_rms_norm>("rms_norm", launch_rms_norm);
    add_for_each_set<plan_activate>("activate", launch_activate);
    add_for_each_set<plan_sample>("sample", launch_sample);
    add_for_each_set<plan_logprobs>("logprobs", launch_logprobs);
    add_for_each_set<plan_dense_attention>("dense_attention", launch_dense_attention);
    add_for_each_set<plan_elementwise>("elementwise", launch_elementwise);
    add_for_each_set<plan_matmul>("matmul", launch_matmul);
    add_for_each_set<plan_reduce>("reduce", launch_reduce);
    add("adjust_logits", plan_adjust_logits, launch_adjust_logits);
    add("all_gather", plan_all_gather, launch_all_gather);
    add("all_reduce", plan_all_reduce, launch_all_reduce);
    add("binary", plan_binary, launch_binary);
    add("cast", plan_cast, launch_cast);
    add("concat", plan_concat, launch_concat);
    add("embedding", plan_embedding, launch_embedding);
    add("feed_tokens", plan_feed_tokens, launch_feed_tokens);
    add("head_linear", plan_head_linear, launch_head_linear);
    add("latent_heads", plan_latent_heads, launch_latent_heads);
    add("quantize", plan_quantize, launch_quantize);
    add("rope", plan_rope, launch_rope);
    add("sigmoid_gate", plan_sigmoid_gate, launch_sigmoid_gate);
    add("strided", plan_strided, launch_strided);
    add("take_rows", plan_take_rows, launch_take_rows);
  }

  void add(const char* op, decltype(KernelEntry::plan) plan, Launch launch,
           const std::string& suffix = "") {
    entries.push_back({text("cpu.{}{}", op, suffix), op, plan});
    launches.push_back(launch);
  }

  template <auto kPlanner, size_t kSet = 0>
  void add_for_each_set(const char* op, Launch launch) {
    add(op, plan_with_set<kPlanner, kSet>, launch, text(".{}", kInstructionSets[kSet].name));
    if constexpr (kSet + 1 < kInstructionSets.size())
      add_for_each_set<kPlanner, kSet + 1>(op, launch);
  }
};

const Registry& registry() {
  static const Registry instance;
  return instance;
}

}  // namespace

std::span<const KernelEntry> kernels() { return registry().entries; }

Launch find_launch(std::string_view kernel) {
  for (size_t i = 0; i < kernels().size(); ++i) {
    if (kernels()[i].name == kernel) return registry().launches[i];
  }
  fail("the CPU back end has no kernel named {}", kernel);
}

}  // namespace nybble::cpu
