#include "backends/cpu/team.h"

#include <gtest/gtest.h>

#include <latch>
#include <thread>
#include <vector>

#include "nybble/error.h"

namespace nybble::cpu {
namespace {

void expect_each_task_once(int threads, int64_t tasks) {
  std::vector<int> runs(tasks);
  parallel_for(threads, tasks, [&](int64_t task) { ++runs[task]; });
  EXPECT_EQ(runs, std::vector<int>(tasks, 1));
}

TEST(Team, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 7}) {
    expect_each_task_once(threads, 100);
    with_team(threads, [&] {
      for (int64_t loop = 0; loop < 5000; ++loop) expect_each_task_once(threads, loop % 41);
    });
  }
}

TEST(Team, FinishesTheShareOfAThreadThatIsHeldUp) {
  constexpr int64_t kTasks = 64;
  for (const int64_t stalled : {int64_t{0}, kTasks / 2}) {
    std::latch others(kTasks - 1);
    parallel_for(2, kTasks, [&](int64_t task) {
      if (task == stalled) {
        others.wait();
      } else {
        others.count_down();
      }
    });
    EXPECT_TRUE(others.try_wait());
  }
}

TEST(Team, PassesOnAnErrorAndWorksAfterwards) {
  EXPECT_THROW(with_team(3, [] { throw Error("failed"); }), Error);
  expect_each_task_once(3, 10);
}

TEST(Team, ServesSeveralCallersAtOnce) {
  const auto call = [] {
    with_team(2, [] {
      for (int loop = 0; loop < 1000; ++loop) expect_each_task_once(2, 16);
    });
  };
  const std::jthread other(call);
  call();
}

}  // namespace
}  // namespace nybble::cpu
