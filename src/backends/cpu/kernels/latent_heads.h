#pragma once

#include "runtime/kernel.h"

namespace nybble::cpu {

PlanOrRejection plan_latent_heads(const Problem& problem);
void launch_latent_heads(const Plan& plan, const LaunchArgs& args);

}  // namespace nybble::cpu
