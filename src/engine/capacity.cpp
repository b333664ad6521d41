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
constexpr int64_t kStepLogitEdits = 1 << 20;
constexpr int64_t kLeastSlots = 2;  // A snapshot to read, and a state to write.
constexpr int64_t kSpareSnapshots = 8;
constexpr double kMostGrowth = 1024;  // Of a pool that is asked to fill the memory.

// `name` is the option's name in Python and in the commands.
int64_t option_or(const char* name, int64_t value, int64_t limit, int64_t fallback) {
  require(value >= 0 && value <= limit, "{}: expected a number from 1 to {}, found {}", name, limit,
          value);
  return value == 0 ? fallback : value;
}

std::string size_text(double bytes) {
  return bytes < 1e9 ? text("{:.1f} MB", bytes / 1e6) : text("{:.2f} GB", bytes / 1e9);
}

// The most pages that a window and the tokens after it can touch.
int64_t window_span_pages(int64_t window, int64_t tokens) {
  return window == 0 ? 0 : ceil_div(window + tokens, kPageTokens) + 1;
}

double bytes_of(const StateAmounts& units, const StateAmounts& unit_bytes) {
  const auto product = [](int64_t a, int64_t b) { return static_cast<double>(a) * b; };
  return product(units.paged, unit_bytes.paged) + product(units.windowed, unit_bytes.windowed) +
         product(units.fixed, unit_bytes.fixed);
}

// What one request needs to fill a context.
StateAmounts least_units(const Capacity& wanted, const ModelOptions& options) {
  const int64_t context =
      options.max_context != 0 ? wanted.context : std::min(wanted.context, kLeastContext);
  return {.paged = options.kv_cache_tokens != 0 ? wanted.pages : ceil_div(context, kPageTokens),
          .windowed =
              std::min(window_span_pages(wanted.window, wanted.step_tokens), wanted.window_pages),
          .fixed = std::min(wanted.slots, kLeastSlots)};
}

}  // namespace

Capacity wanted_capacity(const ModelOptions& options, const ModelSizes& model, DeviceKind device) {
  require(options.memory_share >= 0 && options.memory_share <= 1,
          "gpu_memory_utilization: expected a number above 0 and at most 1, found {}",
          options.memory_share);
  const Defaults defaults = defaults_for(device);
  const int64_t context =
      option_or("max_model_len", options.max_context, model.context, model.context);
  const int64_t most_sequences =
      option_or("max_num_seqs", options.max_sequences, kMaxSequences, defaults.sequences);
  const int64_t step_tokens =
      option_or("max_num_batched_tokens", options.max_step_tokens, kMaxStepTokens,
                std::max(defaults.step_tokens, most_sequences));
  const int64_t sequences = std::min(most_sequences, step_tokens);
  const int64_t typical = round_up(std::min(context, kTypicalSequenceTokens), kPageTokens);
  const int64_t cache_tokens = option_or("kv_cache_tokens", options.kv_cache_tokens,
                                         kMaxCacheTokens, std::max(context, sequences * typical));
  const int64_t pages = ceil_div(cache_tokens, kPageTokens);
  // Each running request has its window and its slot, and as many again are kept for reuse.
  const int64_t copies = options.prefix_caching ? 2 * sequences + kSpareSnapshots : sequences + 1;
  const int64_t window_pages = copies * window_span_pages(model.window, 1) +
                               window_span_pages(model.window, 2 * step_tokens);
  return {
      .context = std::min(context, cache_tokens),
      .pages = pages,
      .window = model.window,
      .window_pages = std::min(window_pages, pages),
      .slots = model.is_recurrent ? copies : 0,
      .sequences = sequences,
      .step_tokens = step_tokens,
      .logit_rows = std::clamp(kLeastLogitRows, sequences, step_tokens),
      .logit_edits = std::clamp(kStepLogitEdits, model.vocabulary, sequences * model.vocabulary),
      .prefix_caching = options.prefix_caching};
}

Capacity fit_capacity(Capacity wanted, const ModelOptions& options, const MemoryNeeds& needs,
                      int64_t free_bytes, DeviceKind device) {
  const bool fills = options.memory_share > 0 && device != DeviceKind::cpu;
  const double usable_bytes = static_cast<double>(free_bytes) * (fills ? options.memory_share : 1);
  const double spare_bytes = usable_bytes - needs.weight_bytes - needs.scratch_bytes;
  const StateAmounts least = least_units(wanted, options);
  const double least_bytes = bytes_of(least, needs.unit_bytes);
  require(
      least_bytes <= spare_bytes,
      "the model needs {} ({} of weights, {} of KV cache for {} tokens, {} of scratch), but the "
      "{} has {} free{}",
      size_text(needs.weight_bytes + needs.scratch_bytes + least_bytes),
      size_text(needs.weight_bytes), size_text(least_bytes), least.paged * kPageTokens,
      size_text(needs.scratch_bytes), device == DeviceKind::cpu ? "machine" : "GPU",
      size_text(usable_bytes), fills ? " within gpu_memory_utilization" : "");

  // Every pool gets the same part of what it wants beyond its least.
  const StateAmounts most{wanted.pages, wanted.window_pages, wanted.slots};
  const double wanted_bytes = bytes_of(most, needs.unit_bytes) - least_bytes;
  const double given_bytes =
      spare_bytes * (fills ? 1 : defaults_for(device).cache_share) - least_bytes;
  const double part = std::clamp(given_bytes / std::max(wanted_bytes, 1.0), 0.0,
                                 fills && options.kv_cache_tokens == 0 ? kMostGrowth : 1);
  const auto sized = [&](int64_t StateAmounts::* pool) {
    if (needs.unit_bytes.*pool == 0) return most.*pool;
    // The tiny addition keeps an exact fit from being rounded down.
    const double extra = part * static_cast<double>(most.*pool - least.*pool) + 1e-6;
    return std::min(least.*pool + static_cast<int64_t>(extra), kMaxCacheTokens / kPageTokens);
  };
  wanted.pages = sized(&StateAmounts::paged);
  wanted.window_pages = sized(&StateAmounts::windowed);
  wanted.slots = sized(&StateAmounts::fixed);
  if (wanted.slots > 0) wanted.sequences = std::min(wanted.sequences, wanted.slots - 1);

  if (const int64_t held = wanted.pages * kPageTokens; held < wanted.context) {
    warn(text("free memory shortens the context from {} to {} tokens; set max_model_len to choose",
              wanted.context, held));
    wanted.context = held;
  }
  return wanted;
}

}  // namespace nybble::engine
