#include "backends/cpu/kernels/kernels.h"

namespace nybble::cpu {

double estimate_microseconds(const Problem& problem, const InstructionSet& set, double flops,
                             double weight_bytes) {
  double bytes = weight_bytes;
  for (const auto* operands : {&problem.inputs, &problem.outputs}) {
    for (const Operand& operand : *operands) {
      if (operand.present) bytes += static_cast<double>(operand.count() * size_of(operand.dtype));
    }
  }
  const Device& device = problem.device;
  const auto outputs = static_cast<double>(problem.outputs.front().count());
  return 1e6 * (bytes / device.bytes_per_second +
                flops * outputs / (set.flops_per_core * device.processors));
}

}  // namespace nybble::cpu
