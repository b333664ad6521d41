#pragma once

// Times one attention layer, the write to its cache included. A recorded run holds several layers,
// whose caches are together too large for the device's own.

#include <cstdint>
#include <string>

#include "nybble/context.h"
#include "nybble/program.h"

namespace nybble::bench {

enum class AttentionPhase : uint8_t {
  prefill,  // Every token of each sequence, causally.
  decode,   // The last token of each.
  encode,   // Every token sees all of its sequence, and nothing is cached.
};

struct AttentionCase {
  AttentionPhase phase = AttentionPhase::prefill;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_size = 0;
  int32_t sequences = 0;
  int32_t tokens = 0;  // Of each sequence.
  bool fp8_cache = false;
};

// Figures are for one layer.
struct AttentionResult {
  std::string kernel;
  std::string plan;
  double microseconds = 0;  // The median over the replays.
  double flops = 0;         // Of the scores that no mask hides.
  double bytes = 0;         // Of the keys and values.
  int layers = 0;
  int replays = 0;
  // The step's own rows, on the device: [sequences, rows, heads of each kind, head size].
  Tensor qkv;
  Tensor output;
};

AttentionResult run_attention(const AttentionCase& test, const Context& context,
                              const KernelOptions& kernels);

}  // namespace nybble::bench
