#include <gtest/gtest.h>

#include <random>
#include <set>
#include <string>
#include <vector>

#include "backends/cuda/attention/tiles.h"
#include "backends/cuda/targets.h"

namespace nybble::cuda::attention {
namespace {

// What happens to each position, found as the decode kernel finds it: a 'c' for each time that it
// is read from the cache, an 'f' if from the input.
std::vector<std::string> reads(const Sizes& sizes, int position, int earlier_rows) {
  std::vector<std::string> result(position + 1);
  const RowKeys keys(sizes.op, position, earlier_rows);
  for (int split = 0; split < sizes.splits; ++split) {
    const Pages dealt = keys.dealt_to(split, sizes.splits);
    for (int page = dealt.begin; page < dealt.end; page += dealt.step) {
      const Range tokens = within_page(keys.cached, page);
      for (int token = tokens.begin; token < tokens.end; ++token)
        result.at(page * kPage + token) += 'c';
    }
    for (int back = 0; RowKeys::takes_fresh(split, sizes.splits) && back < keys.fresh.size();
         ++back) {
      result.at(position - back) += 'f';
    }
  }
  return result;
}

TEST(AttentionSchedule, SplitsReadEachVisibleKeyOnceAndThoseOfThisStepFromTheInput) {
  std::mt19937 random(1);
  for (const int window : {0, 1, 63, 64, 65, 300}) {
    for (const int splits : {1, 2, 7, 33}) {
      for (int position = 0; position < 2500; position += position < 200 ? 1 : 61) {
        const auto earlier_rows = static_cast<int>(random() % 2 * random() % (position + 1));
        std::vector<std::string> expected(position + 1);
        for (int key = 0; key <= position; ++key) {
          if (window != 0 && position - key >= window) continue;
          expected[key] = position - key <= earlier_rows ? "f" : "c";
        }
        ASSERT_EQ(reads({.op = {.window = window}, .splits = splits}, position, earlier_rows),
                  expected)
            << "window " << window << ", splits " << splits << ", position " << position;
      }
    }
  }
}

// How often each query of each row lands in a tile, found as the tiled kernels find it.
std::vector<int> takers(const TiledAttention& tiled) {
  std::vector<int> counts(static_cast<size_t>(tiled.rows) * tiled.op.heads);
  for (int number = 0; number < tiled.tiles(); ++number) {
    int owner = -1;
    for (int index = 0; index < tiled.sequences; ++index) {
      if (tiled.slots_of(index, tiled.sequence(index).rows).contains(tiled.slot_of(number))) {
        owner = index;
      }
    }
    const QueryTile tile = owner < 0 ? QueryTile{} : tiled.tile_in(owner, number);
    for (int query = 0; query < tile.queries.size(); ++query) {
      ++counts.at(tiled.offset(tile, query, tiled.op.heads));
    }
  }
  return counts;
}

TEST(AttentionSchedule, TilesTakeEachQueryOnce) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    TiledAttention paged{.op = {.heads = 2 + 2 * below(20), .kv_heads = 2, .head_size = 1},
                         .sequences = 1 + below(6),
                         .tile_rows = 64 + 64 * below(3)};
    std::vector<int32_t> spans;
    std::vector<int32_t> bounds{0};
    for (int sequence = 0; sequence < paged.sequences; ++sequence) {
      spans.insert(spans.end(), {paged.rows, below(below(2) == 0 ? 3 : 150)});
      bounds.push_back(paged.rows += spans.back());
    }
    const std::vector<int32_t> positions(paged.rows);
    paged.spans = spans.data();
    paged.positions = positions.data();
    TiledAttention dense = paged;
    dense.entry_rows = paged.rows;
    dense.entry_sequences = paged.sequences;
    dense.bounds = bounds.data();
    dense.rows *= 3;
    dense.sequences *= 3;
    for (const TiledAttention& tiled : {paged, dense}) {
      ASSERT_EQ(takers(tiled),
                std::vector<int>(static_cast<size_t>(tiled.rows) * tiled.op.heads, 1));
    }
  }
}

TEST(AttentionSchedule, AnyBoundsStayInsideTheirEntry) {
  const std::array bounds{7, -5, INT_MAX, 3, INT_MIN};
  const TiledAttention tiled{.entry_rows = 10, .entry_sequences = 4, .bounds = bounds.data()};
  for (int index = 4; index < 8; ++index) {
    const Sequence sequence = tiled.sequence(index);
    EXPECT_GE(sequence.rows.begin, 10);
    EXPECT_GE(sequence.keys, 0);
    EXPECT_LE(std::max(sequence.rows.end, sequence.first_key_row + sequence.keys), 20);
  }
}

TEST(AttentionSchedule, HeadsFillTheirPagesExactly) {
  const Sizes sizes{.op = {.heads = 6, .kv_heads = 3, .head_size = 72}};
  int64_t next = 0;
  for (int page = 0; page < 2; ++page) {
    for (int half = 0; half < 2 * sizes.op.kv_heads; ++half) {
      EXPECT_EQ(sizes.cache_offset(page, half / 2, half % 2 == 1), next);
      next += kPageTokens * sizes.op.head_size * 2;
    }
  }
  EXPECT_EQ(sizes.cache_offset(1 << 20, 0, false), next << 19);
}

TEST(AttentionSchedule, TilesFitEveryCardAndAvoidBankConflicts) {
  for (const int columns : kTileColumns) {
    for (const Tiling tiling :
         {decode_tiling(columns), prefill_tiling(columns), latent_tiling(kLatentColumns)}) {
      for (const Target& card : kTargets) {
        EXPECT_LE(tiling.shared_bytes(), card.shared_kib_per_block << 10) << card.name;
      }
      std::set<int> banks;  // In units of 16 bytes.
      for (int row = 0; row < 8; ++row) banks.insert(row * tiling.row_elements() / kChunk % 8);
      EXPECT_EQ(banks.size(), 8);
    }
  }
}

}  // namespace
}  // namespace nybble::cuda::attention
