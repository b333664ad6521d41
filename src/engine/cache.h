#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/pool.h"
#include "engine/step.h"
#include "graph/ops/attention.h"

namespace nybble::engine {

// What one sequence holds of the cache. Only the Cache changes it.
struct Holding {
  int64_t scheduled_tokens = 0;
  int64_t confirmed_tokens = 0;
  std::vector<int32_t> pages;
  std::vector<int32_t> window_pages;
  int64_t passed_window_pages = 0;
  std::vector<int32_t> slots;  // The last has the newest state; queued steps still read the others.
  bool at_snapshot = false;    // The newest state must not be overwritten.
  uint64_t last_block = 0;
};

// The pools of a model's state, and the prefixes that they still hold.
//
// A block is kPageTokens tokens, named by those ids and by the block before it, so a hit compares
// every id. It has a page, and perhaps a window page and a snapshot of the recurrent state at its
// end. A sequence can resume after a block if it has all the pages, those of the last window, and
// a snapshot.
//
// Steps execute in order, so a unit may be handed on while a step that uses it is still queued.
class Cache {
 public:
  enum class Shortage : uint8_t { none, pages, slot };

  explicit Cache(const Capacity& capacity);

  // Gives an empty holding the longest start of `tokens` that can be resumed. Returns the length
  // of the longest that has been seen before.
  int64_t resume(Holding& holding, const std::string& salt, std::span<const int32_t> tokens);
  // Gives the sequence's next span its units, and the sequence pages for `length` tokens; or takes
  // nothing, if that would not leave `spare_pages`.
  Shortage place(Holding& holding, Span& span, int64_t length, int64_t spare_pages = 0);
  // After the span has run and given finite logits: offers its whole blocks to later requests, and
  // releases what the sequence has no more use for.
  void confirm(Holding& holding, const Span& span, const std::string& salt,
               std::span<const int32_t> tokens);
  void release(Holding& holding);

  double usage() const;  // The held share of the fullest pool.

 private:
  enum Kind : uint8_t { kPage, kWindowPage, kSlot, kKinds };

  struct Name {
    uint64_t parent = 0;
    std::string salt;  // Of a first block.
    std::array<int32_t, kPageTokens> tokens{};

    auto operator<=>(const Name&) const = default;
  };
  struct Block {
    uint64_t id = 0;  // Never reused, so the children of a dropped block just age out.
    std::array<int32_t, kKinds> units{kNoUnit, kNoUnit, kNoUnit};
  };
  using Blocks = std::map<Name, Block>;

  static Name name_of(uint64_t parent, const std::string& salt, std::span<const int32_t> tokens,
                      int64_t index);
  // The first window page that a row at `position` reads.
  int64_t first_window_page(int64_t position) const;
  int32_t take(Kind kind);
  void attach(Blocks::iterator block, Kind kind, int32_t unit);
  void detach(Block& block, Kind kind);

  Capacity capacity_;
  std::array<Pool, kKinds> pools_;
  Blocks blocks_;
  std::array<std::unordered_map<int32_t, Blocks::iterator>, kKinds> owners_;  // By unit.
  uint64_t next_block_ = 1;
};

}  // namespace nybble::engine
