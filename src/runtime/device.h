#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "nybble/tensor.h"

namespace nybble {

// Kernels that suit a device's architecture, but cannot be used on this one.
struct BarredKernels {
  std::string pattern;
  std::string reason;
};

// All that kernel selection knows of a device, so any machine can plan for any other.
struct Device {
  DeviceKind kind = DeviceKind::cpu;
  std::string name;
  int architecture = 0;           // CUDA: the compute capability, 90 for sm_90.
  uint32_t instruction_sets = 0;  // CPU: a bit for each of the back end's sets that it can run.
  int processors = 1;             // Threads, or streaming multiprocessors.
  int64_t shared_bytes_per_block = 0;
  int64_t memory_bytes = 0;
  double bytes_per_second = 1e10;  // Nominal rates, for cost estimates.
  double flops_per_second = 1e11;
  std::vector<BarredKernels> barred;

  // The type that kernels take and give activations in. A pass inserts the casts.
  DType compute_dtype() const { return kind == DeviceKind::cpu ? DType::f32 : DType::bf16; }
};

}  // namespace nybble
