#include "backends/cuda/targets.h"

#include <string>

#include "backends/cuda/cuda.h"
#include "core/error.h"

namespace nybble::cuda {

Device describe_target(std::string_view target) {
  const std::string wanted = letters_and_digits(target);
  std::string known;
  for (const Target& card : kTargets) {
    if (wanted == card.name || wanted == text("sm{}", card.architecture)) {
      return {.kind = DeviceKind::cuda,
              .name = std::string(card.name),
              .architecture = card.architecture,
              .processors = card.processors,
              .shared_bytes_per_block = int64_t{card.shared_kib_per_block} << 10,
              .memory_bytes = int64_t{card.memory_gib} << 30,
              .bytes_per_second = card.bytes_per_second,
              .flops_per_second = card.flops_per_second};
    }
    known += text("{}{} (sm_{})", known.empty() ? "" : ", ", card.name, card.architecture);
  }
  fail("unknown target '{}': expected one of {}", target, known);
}

}  // namespace nybble::cuda
