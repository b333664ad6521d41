#include "backends/cuda/planning.h"

#include "core/error.h"

namespace nybble::cuda {

std::optional<Rejection> reject_unless_bf16(const Problem& problem, int position) {
  const Operand& input = problem.inputs[position];
  if (!input.present || input.dtype == DType::bf16) return std::nullopt;
  return Rejection{text("takes bfloat16 activations, not {}", to_string(input.dtype))};
}

double streaming_microseconds(const Problem& problem) {
  double bytes = 0;
  for (const auto* operands : {&problem.inputs, &problem.outputs}) {
    for (const Operand& operand : *operands) {
      if (operand.present) bytes += static_cast<double>(operand.count() * size_of(operand.dtype));
    }
  }
  return kLaunchMicroseconds + 1e6 * bytes / problem.device.bytes_per_second;
}

}  // namespace nybble::cuda
