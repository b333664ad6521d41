#include <gtest/gtest.h>

#include <random>
#include <set>
#include <string>
#include <vector>

#include "backends/cuda/attention/schedule.h"
#include "backends/cuda/targets.h"

namespace nybble::cuda::attention {
namespace {

// What happens to each position, found as the decode kernel finds it: a 'c' for each time that it
// is read from the cache, an 'f' if from the input.
std::vector<std::string> reads(const Sizes& sizes, int position, int earlier_rows) {
  std::vector<std::string> result(position + 1);
  const RowKeys keys(sizes, position, earlier_rows);
  for (int split = 0; split < sizes.splits; ++split) {
    const Stretches dealt = keys.dealt_to(split, sizes.splits);
    for (int stretch = dealt.begin; stretch < dealt.end; stretch += dealt.step) {
      const Range tokens = keys.tokens(stretch);
      for (int token = tokens.begin; token < tokens.end; ++token) {
        result.at(keys.page(stretch) * kPage + token) += keys.is_fresh(stretch) ? 'f' : 'c';
      }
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

TEST(AttentionSchedule, RaggedBatchesGetDistinctSlotsInsideTheGrid) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    const int tile_rows =
        prefill_tiling(kTileColumns.at(random() % kTileColumns.size())).query_rows;
    Sizes sizes{.op = {.heads = 1 + static_cast<int>(random() % 40), .kv_heads = 1},
                .sequences = 1 + static_cast<int>(random() % 12)};
    int next_free = 0;
    for (int sequence = 0; sequence < sizes.sequences; ++sequence) {
      const auto count = static_cast<int>(random() % (random() % 2 == 0 ? 3 : 300));
      const Range slots =
          slots_of(sequence, {sizes.rows, sizes.rows + count}, sizes.group(), tile_rows);
      ASSERT_GE(slots.begin, next_free);
      ASSERT_GE(slots.size() * tile_rows, count * sizes.group());
      ASSERT_LT((slots.size() - 1) * tile_rows, count * sizes.group());
      next_free = slots.end;
      sizes.rows += count;
    }
    ASSERT_LE(next_free, slot_count(sizes, tile_rows));
  }
}

TEST(AttentionSchedule, ResidentBlocksTakeEachTileOnce) {
  for (const int blocks : {1, 7, 132}) {
    std::vector<int> takers(300);
    for (int block = 0; block < blocks; ++block) {
      for (int round = 0; tile_of_round(round, block, blocks) < std::ssize(takers); ++round) {
        ++takers[tile_of_round(round, block, blocks)];
      }
    }
    EXPECT_EQ(takers, std::vector<int>(300, 1)) << blocks;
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
