#include "backends/cuda/memory_pool.h"

#include <gtest/gtest.h>

#include <map>
#include <set>
#include <vector>

namespace nybble::cuda {
namespace {

constexpr int64_t kCapacity = 1 << 20;
constexpr int64_t kKeptLimit = 1 << 19;

struct Ledger {
  std::map<std::byte*, std::vector<std::byte>> blocks;
  std::set<std::byte*> busy;  // Used by work that is still queued.
  int64_t bytes = 0;
  int allocations = 0;
  int waits = 0;
};

class FakeDriver final : public MemorySource {
 public:
  explicit FakeDriver(Ledger& ledger) : ledger_(ledger) {}

  std::byte* allocate(int64_t bytes) override {
    if (ledger_.bytes + bytes > kCapacity) return nullptr;
    std::vector<std::byte> block(bytes);
    std::byte* address = block.data();
    ledger_.blocks[address] = std::move(block);
    ledger_.bytes += bytes;
    ++ledger_.allocations;
    return address;
  }
  void release(std::byte* block) override {
    ledger_.busy.clear();
    ledger_.bytes -= std::ssize(ledger_.blocks.at(block));
    ledger_.blocks.erase(block);
  }
  void wait_until_idle() override {
    ledger_.busy.clear();
    ++ledger_.waits;
  }

 private:
  Ledger& ledger_;
};

class Pool : public testing::Test {
 protected:
  Ledger ledger_;
  std::shared_ptr<MemoryPool> pool_ =
      std::make_shared<MemoryPool>(std::make_unique<FakeDriver>(ledger_), kKeptLimit);
};

TEST_F(Pool, ReusesBlocksButNeverOneThatQueuedWorkMayUse) {
  for (int call = 0; call < 10000; ++call) {
    const int64_t bytes = 256 + call % 3 * 256;
    const Memory output = pool_->allocate(bytes);
    ASSERT_GE(std::ssize(ledger_.blocks.at(output.get())), bytes);
    ASSERT_TRUE(ledger_.busy.insert(output.get()).second);
  }
  EXPECT_LT(ledger_.allocations, 200);
  EXPECT_LT(ledger_.waits, 200);
}

TEST_F(Pool, GivesLargeBlocksBackAtOnce) {
  pool_->allocate(kKeptLimit + 1);
  EXPECT_EQ(ledger_.bytes, 0);
}

TEST_F(Pool, GivesUpWhatItKeepsBeforeItRunsOut) {
  pool_->allocate(kKeptLimit);
  EXPECT_EQ(pool_->kept_bytes(), kKeptLimit);
  const Memory all = pool_->allocate(kCapacity);
  EXPECT_NE(all, nullptr);
  EXPECT_EQ(pool_->allocate(1), nullptr);
}

TEST_F(Pool, LivesAsLongAsItsLastBlock) {
  Memory memory = pool_->allocate(256);
  pool_.reset();
  EXPECT_EQ(ledger_.bytes, 256);
  memory.reset();
  EXPECT_EQ(ledger_.bytes, 0);
}

}  // namespace
}  // namespace nybble::cuda
