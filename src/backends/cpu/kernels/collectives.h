#pragma once

#include "runtime/kernel.h"

namespace nybble::cpu {

PlanOrRejection plan_all_gather(const Problem& problem);
PlanOrRejection plan_all_reduce(const Problem& problem);

void launch_all_gather(const Plan& plan, const LaunchArgs& args);
void launch_all_reduce(const Plan& plan, const LaunchArgs& args);

}  // namespace nybble::cpu
