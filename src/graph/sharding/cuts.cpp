#include "graph/sharding/cuts.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "graph/ops/collectives.h"

namespace nybble {
namespace {

constexpr int64_t kCoarsestUnit = 128;
constexpr int64_t kFinestUnit = 8;
constexpr double kNearlyEven = 1.05;  // The longest share, against the mean.

}  // namespace

int64_t Cut::common_divisor(int64_t size) const {
  for (const int64_t bound : std::span(bounds).first(bounds.size() - 1)) {
    size = std::gcd(size, bound);
  }
  return size;
}

Cut Cut::scaled(int64_t factor) const {
  Cut cut = *this;
  for (int64_t& bound : cut.bounds) bound *= factor;
  return cut;
}

Cut cut_evenly(int64_t count, int ranks) {
  Cut cut;
  for (int rank = 0; rank <= ranks; ++rank) cut.bounds.push_back(start_of_part(count, ranks, rank));
  return cut;
}

Cut cut_heads(int64_t heads, int64_t groups, int ranks) {
  const int64_t each = heads / groups;
  if (groups >= ranks) return cut_evenly(groups, ranks).scaled(each);
  Cut cut;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t sharers = ranks * (group + 1) / groups - ranks * group / groups;
    for (int64_t sharer = 0; sharer < sharers; ++sharer) {
      cut.bounds.push_back(group * each + start_of_part(each, sharers, sharer));
    }
  }
  cut.bounds.push_back(heads);
  return cut;
}

std::optional<Cut> cut_width(int64_t width, int64_t block, int ranks) {
  std::optional<Cut> best;
  for (int64_t power = kCoarsestUnit; power >= kFinestUnit; power /= 2) {
    const int64_t unit = std::lcm(power, block);
    if (ceil_div(width, unit) < ranks) continue;
    Cut cut = cut_evenly(ceil_div(width, unit), ranks).scaled(unit);
    cut.bounds.back() = width;
    if (!best || cut.bounds[1] < best->bounds[1]) best = cut;
    if (static_cast<double>(cut.bounds[1]) * ranks <= kNearlyEven * width) break;
  }
  return best;
}

int64_t finest_block(const Encoding& encoding) {
  return encoding.scale == ScaleType::f32 ? kFinestFloatGroup : std::max(encoding.group, 1);
}

}  // namespace nybble
