#include "backends/cuda/targets.h"

#include <algorithm>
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

Device imitate(Device card, const Device& target) {
  require(feature_level(card.architecture) >= feature_level(target.architecture) &&
              (target.architecture != 90 || card.architecture == 90),
          "target: the {} (sm_{}) lacks instructions that the plans for {} (sm_{}) use", card.name,
          card.architecture, target.name, target.architecture);
  // Hopper alone has the instruction in software.
  if (card.architecture != 90 && !has_block_scaled_mma(card.architecture)) {
    card.barred.push_back({"*.fp4", text("the {} has no block-scaled mma.sync", card.name)});
  }
  card.name = text("{} as {}", card.name, target.name);
  card.architecture = target.architecture;
  card.shared_bytes_per_block =
      std::min(card.shared_bytes_per_block, target.shared_bytes_per_block);
  return card;
}

}  // namespace nybble::cuda
