#pragma once

// Where the ranks' shares of an axis begin and end.

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/encoding.h"
#include "graph/weights.h"

namespace nybble {

// Rank r has [bounds[r], bounds[r + 1]). No share is empty, or longer than the first.
struct Cut {
  std::vector<int64_t> bounds;

  Run share(int rank) const { return {bounds[rank], bounds[rank + 1] - bounds[rank]}; }
  // The largest divisor of `size` that divides every bound between two ranks.
  int64_t common_divisor(int64_t size) const;
  Cut scaled(int64_t factor) const;
};

// Needs at least as many things as ranks.
Cut cut_evenly(int64_t count, int ranks);

// Whole groups of heads go to a rank while there are enough. Otherwise several ranks divide the
// heads of one group, and each has a copy of what those share. Needs as many heads as ranks.
Cut cut_heads(int64_t heads, int64_t groups, int ranks);

// At multiples of `block`, and of as large a power of two as keeps the shares nearly even, which
// spares the kernels' padding. Empty if there are fewer blocks than ranks.
std::optional<Cut> cut_width(int64_t width, int64_t block, int ranks);

// The columns of a matrix can be cut at any multiple of this without changing a value.
int64_t finest_block(const Encoding& encoding);

}  // namespace nybble
