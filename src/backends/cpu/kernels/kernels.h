#pragma once

// Each op's planner and launch, and what the planners share.

#include <cstddef>
#include <cstdint>
#include <string>

#include "backends/cpu/instruction_sets.h"
#include "core/numeric.h"
#include "runtime/kernel.h"

namespace nybble::cpu {

// A kernel with inner loops in `Routines` is offered once per instruction set.
Plan plan_activate(const Problem& problem, const InstructionSet& set);
PlanOrRejection plan_attention(const Problem& problem, const InstructionSet& set);
Plan plan_linear(const Problem& problem, const InstructionSet& set);
Plan plan_logprobs(const Problem& problem, const InstructionSet& set);
Plan plan_moe(const Problem& problem, const InstructionSet& set);
Plan plan_recurrent(const Problem& problem, const InstructionSet& set);
Plan plan_rms_norm(const Problem& problem, const InstructionSet& set);
Plan plan_dense_attention(const Problem& problem, const InstructionSet& set);
Plan plan_elementwise(const Problem& problem, const InstructionSet& set);
Plan plan_matmul(const Problem& problem, const InstructionSet& set);
Plan plan_reduce(const Problem& problem, const InstructionSet& set);
Plan plan_sample(const Problem& problem, const InstructionSet& set);

PlanOrRejection plan_adjust_logits(const Problem& problem);
PlanOrRejection plan_binary(const Problem& problem);
PlanOrRejection plan_cast(const Problem& problem);
PlanOrRejection plan_concat(const Problem& problem);
PlanOrRejection plan_embedding(const Problem& problem);
PlanOrRejection plan_feed_tokens(const Problem& problem);
PlanOrRejection plan_head_linear(const Problem& problem);
PlanOrRejection plan_quantize(const Problem& problem);
PlanOrRejection plan_rope(const Problem& problem);
PlanOrRejection plan_sigmoid_gate(const Problem& problem);
PlanOrRejection plan_strided(const Problem& problem);
PlanOrRejection plan_take_rows(const Problem& problem);

void launch_activate(const Plan& plan, const LaunchArgs& args);
void launch_adjust_logits(const Plan& plan, const LaunchArgs& args);
void launch_attention(const Plan& plan, const LaunchArgs& args);
void launch_binary(const Plan& plan, const LaunchArgs& args);
void launch_cast(const Plan& plan, const LaunchArgs& args);
void launch_concat(const Plan& plan, const LaunchArgs& args);
void launch_dense_attention(const Plan& plan, const LaunchArgs& args);
void launch_elementwise(const Plan& plan, const LaunchArgs& args);
void launch_embedding(const Plan& plan, const LaunchArgs& args);
void launch_feed_tokens(const Plan& plan, const LaunchArgs& args);
void launch_head_linear(const Plan& plan, const LaunchArgs& args);
void launch_linear(const Plan& plan, const LaunchArgs& args);
void launch_logprobs(const Plan& plan, const LaunchArgs& args);
void launch_matmul(const Plan& plan, const LaunchArgs& args);
void launch_moe(const Plan& plan, const LaunchArgs& args);
void launch_quantize(const Plan& plan, const LaunchArgs& args);
void launch_recurrent(const Plan& plan, const LaunchArgs& args);
void launch_reduce(const Plan& plan, const LaunchArgs& args);
void launch_rms_norm(const Plan& plan, const LaunchArgs& args);
void launch_rope(const Plan& plan, const LaunchArgs& args);
void launch_sample(const Plan& plan, const LaunchArgs& args);
void launch_sigmoid_gate(const Plan& plan, const LaunchArgs& args);
void launch_strided(const Plan& plan, const LaunchArgs& args);
void launch_take_rows(const Plan& plan, const LaunchArgs& args);

// What runs a kernel.
struct Cores {
  int threads = 1;
  const Routines* routines = nullptr;
};

inline Cores cores_of(const Problem& problem, const InstructionSet& set) {
  return {problem.device.processors, set.routines};
}

// The time to move the operands and `weight_bytes`, and to do `flops` for each output value. The
// times add, so that a better instruction set wins even where memory is the limit.
double estimate_microseconds(const Problem& problem, const InstructionSet& set, double flops = 1,
                             double weight_bytes = 0);

// What a product of floats rounds its inputs to: bf16 in the fastest mode, where that is faster.
inline Precision float_precision(const Problem& problem, const InstructionSet& set) {
  const bool is_faster = set.bf16_dots && (problem.device.instruction_sets & kFastBf16Dots) != 0;
  return is_faster && problem.activations == ActivationMode::int8 ? Precision::bf16
                                                                  : Precision::f32;
}

// An array in a kernel's workspace.
template <class T>
struct Scratch {
  int64_t offset_bytes = 0;

  T* in(const LaunchArgs& args) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(args.workspace) + offset_bytes);
  }
};

template <class T>
Scratch<T> reserve(Plan& plan, int64_t count) {
  const Scratch<T> scratch{plan.workspace_bytes};
  plan.workspace_bytes += round_up(count * int64_t{sizeof(T)}, 64);
  return scratch;
}

template <class T = float>
const T* input(const LaunchArgs& args, int position) {
  return static_cast<const T*>(args.inputs[position]);
}

template <class T = float>
const T* weight(const LaunchArgs& args, int slot) {
  return static_cast<const T*>(args.weights[slot]);
}

template <class T = float>
T* output(const LaunchArgs& args, int position = 0) {
  return static_cast<T*>(args.outputs[position]);
}

// An optional array's address, `offset` elements on.
inline const float* offset_or_null(const float* array, int64_t offset) {
  return array == nullptr ? nullptr : array + offset;
}

}  // namespace nybble::cpu
