#include <gtest/gtest.h>

#include <random>
#include <set>
#include <utility>
#include <vector>

#include "backends/cuda/matmul/schedule.h"

namespace nybble::cuda {
namespace {

TEST(Divisor, AgreesWithDivision) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20000; ++trial) {
    const int divisor =
        trial < 300 ? trial + 1 : static_cast<int>(random() >> (2 + trial % 30)) + 1;
    const int multiple = 0x7FFFFFFF / divisor * divisor;
    for (const int n : {0, divisor - 1, divisor, multiple - 1, multiple, 0x7FFFFFFF}) {
      ASSERT_EQ(Divisor(divisor).quotient(n), n / divisor) << n << " / " << divisor;
    }
  }
}

// Walks each warp's runs as the kernel does, and adds the sums of continued panels as it does.
TEST(StreamSchedule, FinishesEveryPanelOnceWithAllItsChunks) {
  constexpr int kWarps = 16;
  std::mt19937 random(2);
  for (int trial = 0; trial < 300; ++trial) {
    const int blocks = 1 + static_cast<int>(random() % 140);
    const int groups = 1 + static_cast<int>(random() % blocks);
    const int panels = 1 + static_cast<int>(random() % 40);
    const int chunks = 1 + static_cast<int>(random() % 50);
    const StreamSchedule schedule(blocks, kWarps, panels, chunks);
    std::vector<int> finished(size_t{1} * groups * panels);
    int next_chunk = 0;

    for (int block = 0; block < blocks; ++block) {
      const StreamShare share = schedule.share(groups, block);
      if (share.first_panel < share.end_panel) {
        ASSERT_LE(schedule.group_of(share.end_panel - 1), schedule.group_of(share.first_panel) + 1);
      }
      for (int warp = 0; warp < kWarps; ++warp) {
        for (StreamCursor cursor = schedule.start(share, warp); cursor.left > 0;) {
          const int panel = cursor.group * panels + cursor.panel;
          const int run = cursor.run(chunks);
          ASSERT_EQ(panel * chunks + cursor.chunk, std::exchange(next_chunk, next_chunk + run));
          if (cursor.chunk == 0) finished[panel] += run;
          for (int other = warp + 1; cursor.chunk == 0 && run == cursor.left && other < kWarps;
               ++other) {
            if (!schedule.continues(share, warp, other)) continue;
            finished[panel] += schedule.start(share, other).run(chunks);
          }
          cursor.finish_run(run, panels);
        }
      }
    }
    ASSERT_EQ(finished, std::vector<int>(finished.size(), chunks)) << "trial " << trial;
  }
}

TEST(TokenTiles, CoverTheRowsWithinTheLimitAndEvenly) {
  for (int limit = kTileTokenStep; limit <= 128; limit += kTileTokenStep) {
    for (int rows = 1; rows < 700; ++rows) {
      int next = 5;
      const int largest = token_tile(0, 5, rows, limit, 0).count;
      ASSERT_LE(largest, limit);
      for (int i = 0; i < ceil_div(rows, limit); ++i) {
        const TokenTile tile = token_tile(0, 5, rows, limit, i);
        ASSERT_EQ(tile.first, std::exchange(next, next + tile.count));
        ASSERT_GT(tile.count, std::max(0, largest - 2 * kTileTokenStep));
      }
      ASSERT_EQ(next, 5 + rows);
    }
  }
}

TEST(TileItems, PairEachTileWithEachBlockOfRowsOnce) {
  for (int tiles = 1; tiles < 30; ++tiles) {
    for (int row_blocks = 1; row_blocks < 12; ++row_blocks) {
      std::set<std::pair<int, int>> seen;
      for (int i = 0; i < tiles * row_blocks; ++i) {
        const auto [tile, row_block] = tile_item(i, tiles, row_blocks);
        ASSERT_TRUE(tile >= 0 && tile < tiles && row_block >= 0 && row_block < row_blocks);
        ASSERT_TRUE(seen.emplace(tile, row_block).second);
      }
    }
  }
}

}  // namespace
}  // namespace nybble::cuda
