#include "backends/cuda/targets.h"

#include <cctype>
#include <string>

#include "backends/cuda/cuda.h"
#include "core/error.h"

namespace nybble::cuda {
namespace {

// "RTX 4090" and "rtx-4090" are "rtx4090"; "sm_90" is "sm90".
std::string letters_and_digits(std::string_view name) {
  std::string result;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) result += static_cast<char>(std::tolower(c));
  }
  return result;
}

}  // namespace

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
