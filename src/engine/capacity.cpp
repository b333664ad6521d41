#include "engine/capacity.h"

#include <algorithm>
#include <string>

#include "core/error.h"
#include "core/log.h"
#include "core/numeric.h"
#include "graph/ops/attention.h"

namespace nybble::engine {
namespace {

struct Defaults {
  int64_t sequences;
  int64_t step_tokens;
  double cache_share;  // Of the memory that the model leaves free.
};

// The CPU shares its memory with the rest of the machine, and gains nothing from larger steps.
Defaults defaults_for(DeviceKind device) {
  return device == DeviceKind::cpu ? Defaults{32, 256, 0.5} : Defaults{256, 2048, 0.9};
}

constexpr int64_t kMaxSequences = 4096;
constexpr int64_t kMaxStepTokens = 65536;
constexpr int64_t kMaxCacheTokens = int64_t{1} << 30;
constexpr int64_t kTypicalSequenceTokens = 2048;
constexpr int64_t kLeastContext = 1024;  // Memory never shortens the context below this.
constexpr int64_t kLeastLogitRows = 64;  // So that scoring a text does not crawl.

int64_t option_or(const char* name, int64_t value, int64_t limit, int64_t fallback) {
  require(value >= 0 && value <= limit, "{}: expected a number from 1 to {}, found {}", name, limit,
          value);
  return value == 0 ? fallback : value;
}

std::string size_text(double bytes) {
  return bytes < 1e9 ? text("{:.1f} MB", bytes / 1e6) : text("{:.2f} GB", bytes / 1e9);
}

}  // namespace

Capacity wanted_capacity(const ModelOptions& options, int64_t model_context, DeviceKind device) {
  const Defaults defaults = defaults_for(device);
  const int64_t context =
      option_or("max_context", options.max_context, model_context, model_context);
  const int64_t most_sequences =
      option_or("max_sequences", options.max_sequences, kMaxSequences, defaults.sequences);
  const int64_t step_tokens = option_or("max_step_tokens", options.max_step_tokens, kMaxStepTokens,
                                        std::max(defaults.step_tokens, most_sequences));
  const int64_t sequences = std::min(most_sequences, step_tokens);
  const int64_t typical = round_up(std::min(context, kTypicalSequenceTokens), kPageTokens);
  const int64_t cache_tokens = option_or("kv_cache_tokens", options.kv_cache_tokens,
                                         kMaxCacheTokens, std::max(context, sequences * typical));
  return {.context = std::min(context, cache_tokens),
          .pages = ceil_div(cache_tokens, kPageTokens),
          .sequences = sequences,
          .step_tokens = step_tokens,
          .logit_rows = std::clamp(kLeastLogitRows, sequences, step_tokens)};
}

Capacity fit_capacity(Capacity wanted, const ModelOptions& options, const MemoryNeeds& needs,
                      int64_t free_bytes, DeviceKind device) {
  const int64_t least_context =
      options.max_context != 0 ? wanted.context : std::min(wanted.context, kLeastContext);
  const int64_t least_pages =
      options.kv_cache_tokens != 0 ? wanted.pages : ceil_div(least_context, kPageTokens);
  const int64_t spare_pages =
      (free_bytes - needs.weight_bytes - needs.scratch_bytes) / needs.page_bytes;
  if (spare_pages < least_pages) {
    const double cache_bytes =
        static_cast<double>(least_pages) * static_cast<double>(needs.page_bytes);
    fail(
        "the model needs {} ({} of weights, {} of KV cache for {} tokens, {} of scratch), but the "
        "{} has {} free",
        size_text(needs.weight_bytes + needs.scratch_bytes + cache_bytes),
        size_text(needs.weight_bytes), size_text(cache_bytes), least_pages * kPageTokens,
        size_text(needs.scratch_bytes), device == DeviceKind::cpu ? "machine" : "GPU",
        size_text(free_bytes));
  }

  const auto share =
      static_cast<int64_t>(static_cast<double>(spare_pages) * defaults_for(device).cache_share);
  wanted.pages = std::clamp(share, least_pages, wanted.pages);
  if (const int64_t held = wanted.pages * kPageTokens; held < wanted.context) {
    warn(text("free memory shortens the context from {} to {} tokens; set max_context to choose",
              wanted.context, held));
    wanted.context = held;
  }
  return wanted;
}

}  // namespace nybble::engine
