#pragma once

// What the plans of all the small kernels have in common.

#include <optional>
#include <string>

#include "runtime/kernel.h"

namespace nybble::cuda {

constexpr double kLaunchMicroseconds = 1.5;

// Refuses activations that are not bf16 at input `position`.
std::optional<Rejection> reject_unless_bf16(const Problem& problem, int position = 0);

// The time of one launch that moves each input and output once.
double streaming_microseconds(const Problem& problem);

template <class Parameters>
Plan make_plan(double microseconds, std::string summary, const Parameters& parameters) {
  Plan plan{.microseconds = microseconds, .summary = std::move(summary)};
  plan.set_parameters(parameters);
  return plan;
}

}  // namespace nybble::cuda
