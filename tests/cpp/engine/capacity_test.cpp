#include "engine/capacity.h"

#include <gtest/gtest.h>

#include "support/refusals.h"

namespace nybble::engine {
namespace {

constexpr int64_t kGigabyte = 1'000'000'000;
constexpr MemoryNeeds kNeeds{.weight_bytes = 10 * kGigabyte,
                             .scratch_bytes = kGigabyte,
                             .unit_bytes = {.paged = 10'000'000}};

Capacity fit(const ModelOptions& options, int64_t free_bytes) {
  const Capacity wanted =
      wanted_capacity(options, {.context = 32768, .vocabulary = 1000}, DeviceKind::cuda);
  return fit_capacity(wanted, options, kNeeds, free_bytes, DeviceKind::cuda);
}

TEST(Capacity, AmpleMemoryIsNotAllTaken) {
  const Capacity capacity = fit({.max_sequences = 32}, 1000 * kGigabyte);
  EXPECT_EQ(capacity.context, 32768);
  EXPECT_EQ(capacity.pages * 64, 32 * 2048);
}

TEST(Capacity, ScarceMemoryShortensTheContextWithAWarning) {
  const test::Warnings warnings;
  const Capacity capacity = fit({}, 12 * kGigabyte);
  EXPECT_EQ(capacity.pages, 90);
  EXPECT_EQ(capacity.context, 90 * 64);
  EXPECT_TRUE(warnings.contain("from 32768 to 5760"));
}

TEST(Capacity, WhatWasAskedForIsGivenOrRefused) {
  EXPECT_EQ(fit({.max_context = 6400}, 12 * kGigabyte).context, 6400);
  EXPECT_REFUSED(fit({.max_context = 12800}, 12 * kGigabyte), "needs 13.00 GB", "12.00 GB free");
  EXPECT_REFUSED(fit({.kv_cache_tokens = 12800}, 12 * kGigabyte), "12800 tokens");
  EXPECT_REFUSED(fit({.max_context = 40000}, 1000 * kGigabyte), "max_model_len", "32768", "40000");
  EXPECT_REFUSED(fit({.max_sequences = -1}, 1000 * kGigabyte), "max_num_seqs");
}

TEST(Capacity, AShareOfTheMemoryIsFilled) {
  EXPECT_EQ(fit({.max_sequences = 32, .memory_share = 0.5}, 100 * kGigabyte).pages, 3900);
  EXPECT_REFUSED(fit({.memory_share = 0.1}, 100 * kGigabyte), "gpu_memory_utilization");
}

TEST(Capacity, WindowsAndSlotsTakeTheirPartOfScarceMemory) {
  MemoryNeeds needs = kNeeds;
  needs.unit_bytes = {.paged = 1'000'000, .windowed = 1'000'000, .fixed = 50'000'000};
  const ModelSizes model{.context = 32768, .vocabulary = 1000, .window = 128, .is_recurrent = true};
  const Capacity capacity = fit_capacity(wanted_capacity({}, model, DeviceKind::cuda), {}, needs,
                                         21 * kGigabyte, DeviceKind::cuda);
  EXPECT_NEAR(capacity.pages + capacity.window_pages + 50 * capacity.slots, 9000, 52);
  EXPECT_LT(capacity.window_pages, capacity.pages / 3);
  EXPECT_EQ(capacity.sequences, capacity.slots - 1);
  EXPECT_EQ(capacity.context, 32768);
}

TEST(Capacity, AModelLargerThanTheMemoryIsRefusedWithBothSizes) {
  EXPECT_REFUSED(fit({}, 8 * kGigabyte), "needs 11.16 GB", "8.00 GB free");
}

}  // namespace
}  // namespace nybble::engine
