#include "engine/cache.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/numeric.h"

namespace nybble::engine {

Cache::Cache(const Capacity& capacity)
    : capacity_(capacity),
      pools_{Pool(capacity.pages), Pool(capacity.window_pages), Pool(capacity.slots)} {}

int64_t Cache::resume(Holding& holding, const std::string& salt, std::span<const int32_t> tokens) {
  std::vector<const Block*> chain;
  int64_t usable = 0;
  int64_t first_with_window = 0;  // No block from here on lacks its window page.
  while (std::ssize(chain) < std::ssize(tokens) / kPageTokens) {
    const uint64_t parent = chain.empty() ? 0 : chain.back()->id;
    const auto found = blocks_.find(name_of(parent, salt, tokens, std::ssize(chain)));
    if (found == blocks_.end()) break;
    const Block& block = *chain.emplace_back(&found->second);
    const int64_t count = std::ssize(chain);
    if (capacity_.window > 0 && block.units[kWindowPage] == kNoUnit) first_with_window = count;
    if (first_with_window <= first_window_page(count * kPageTokens) &&
        (capacity_.slots == 0 || block.units[kSlot] != kNoUnit)) {
      usable = count;
    }
  }

  const auto hold = [&](int64_t index, Kind kind) {
    pools_[kind].hold(chain[index]->units[kind]);
    return chain[index]->units[kind];
  };
  holding.scheduled_tokens = holding.confirmed_tokens = usable * kPageTokens;
  holding.passed_window_pages = first_window_page(usable * kPageTokens);
  for (int64_t index = 0; index < usable; ++index) {
    holding.last_block = chain[index]->id;
    holding.pages.push_back(hold(index, kPage));
    if (capacity_.window == 0) continue;
    holding.window_pages.push_back(index < holding.passed_window_pages ? kNoUnit
                                                                       : hold(index, kWindowPage));
  }
  holding.at_snapshot = usable > 0 && capacity_.slots > 0;
  if (holding.at_snapshot) holding.slots.push_back(hold(usable - 1, kSlot));
  return std::ssize(chain) * kPageTokens;
}

Cache::Shortage Cache::place(Holding& holding, Span& span, int64_t length, int64_t spare_pages) {
  const int64_t pages = ceil_div(length, kPageTokens) - std::ssize(holding.pages);
  const int64_t window_pages = capacity_.window == 0 ? 0
                                                     : ceil_div(span.end_position(), kPageTokens) -
                                                           std::ssize(holding.window_pages);
  const bool needs_slot = capacity_.slots > 0 && (holding.slots.empty() || holding.at_snapshot);
  if (needs_slot && pools_[kSlot].available() == 0) return Shortage::slot;
  if (pages + spare_pages > pools_[kPage].available() ||
      (window_pages > 0 && window_pages + spare_pages > pools_[kWindowPage].available())) {
    return Shortage::pages;
  }

  for (int64_t i = 0; i < pages; ++i) holding.pages.push_back(take(kPage));
  for (int64_t i = 0; i < window_pages; ++i) holding.window_pages.push_back(take(kWindowPage));
  span.pages = holding.pages;
  span.window_pages = holding.window_pages;
  if (!holding.slots.empty()) span.read_slot = holding.slots.back();
  if (needs_slot) holding.slots.push_back(take(kSlot));
  if (!holding.slots.empty()) span.write_slot = holding.slots.back();
  holding.at_snapshot = span.leaves_snapshot;
  holding.scheduled_tokens = span.end_position();
  return Shortage::none;
}

void Cache::confirm(Holding& holding, const Span& span, const std::string& salt,
                    std::span<const int32_t> tokens) {
  const int64_t end = span.end_position();
  for (int64_t index = holding.confirmed_tokens / kPageTokens;
       capacity_.prefix_caching && index < end / kPageTokens; ++index) {
    const auto [block, is_new] = blocks_.try_emplace(
        name_of(holding.last_block, salt, tokens, index), Block{.id = next_block_});
    if (is_new) ++next_block_;
    holding.last_block = block->second.id;
    // A block that is known moves to these units, which will last at least as long as the sequence.
    attach(block, kPage, holding.pages[index]);
    if (capacity_.window > 0) attach(block, kWindowPage, holding.window_pages[index]);
    if (span.leaves_snapshot && (index + 1) * kPageTokens == end) {
      attach(block, kSlot, span.write_slot);
    }
  }
  holding.confirmed_tokens = end;

  for (int64_t& index = holding.passed_window_pages; index < first_window_page(end); ++index) {
    pools_[kWindowPage].release(std::exchange(holding.window_pages[index], kNoUnit));
  }
  if (span.read_slot != kNoUnit && span.read_slot != span.write_slot) {
    pools_[kSlot].release(span.read_slot);
    holding.slots.erase(holding.slots.begin());
  }
}

void Cache::release(Holding& holding) {
  // Backwards, so that a prefix is evicted from its end.
  const auto release_all = [&](Kind kind, const std::vector<int32_t>& units) {
    for (const int32_t unit : units | std::views::reverse) {
      if (unit != kNoUnit) pools_[kind].release(unit);
    }
  };
  release_all(kPage, holding.pages);
  release_all(kWindowPage, holding.window_pages);
  release_all(kSlot, holding.slots);
  holding = {};
}

double Cache::usage() const {
  double most = 0;
  for (const Pool& pool : pools_) {
    if (pool.size() == 0) continue;
    most = std::max(most, 1 - static_cast<double>(pool.available()) / pool.size());
  }
  return most;
}

Cache::Name Cache::name_of(uint64_t parent, const std::string& salt,
                           std::span<const int32_t> tokens, int64_t index) {
  Name name{.parent = parent, .salt = index == 0 ? salt : ""};
  std::ranges::copy(tokens.subspan(index * kPageTokens, kPageTokens), name.tokens.begin());
  return name;
}

int64_t Cache::first_window_page(int64_t position) const {
  if (capacity_.window == 0) return 0;
  return std::max<int64_t>(position + 1 - capacity_.window, 0) / kPageTokens;
}

int32_t Cache::take(Kind kind) {
  const int32_t unit = pools_[kind].take();
  if (const auto owner = owners_[kind].find(unit); owner != owners_[kind].end()) {
    const Blocks::iterator block = owner->second;
    detach(block->second, kind);
    if (kind == kPage) {  // The rest is of no use without it.
      detach(block->second, kWindowPage);
      detach(block->second, kSlot);
      blocks_.erase(block);
    }
  }
  return unit;
}

void Cache::attach(Blocks::iterator block, Kind kind, int32_t unit) {
  detach(block->second, kind);
  block->second.units[kind] = unit;
  owners_[kind].emplace(unit, block);
  pools_[kind].keep(unit);
}

void Cache::detach(Block& block, Kind kind) {
  const int32_t unit = std::exchange(block.units[kind], kNoUnit);
  if (unit == kNoUnit) return;
  owners_[kind].erase(unit);
  pools_[kind].forget(unit);
}

}  // namespace nybble::engine
