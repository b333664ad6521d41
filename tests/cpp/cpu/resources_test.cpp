#include "backends/cpu/resources.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

namespace nybble::cpu {
namespace {

// A made-up /proc and /sys, of a machine with 16,384,000 bytes, half of them available.
class Resources : public testing::Test {
 protected:
  Resources() {
    write("proc/meminfo", "MemTotal: 16000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n");
  }
  ~Resources() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& content) const {
    const std::filesystem::path path = root + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << content;
  }

  const std::string root = testing::TempDir() + "nybble-resources-" + std::to_string(getpid());
};

class Cores : public Resources {
 protected:
  void SetUp() override {
    if (usable_cores(root) < 2) GTEST_SKIP() << "needs two cores";
  }
};

TEST_F(Resources, WithoutALimitMemoryIsTheMachines) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(memory_limits(root).total_bytes, 16000 * 1024);
  EXPECT_EQ(memory_limits(root).free_bytes, 8000 * 1024);
}

TEST_F(Resources, AnAncestorsLimitHoldsAndPageCacheIsFree) {
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/memory.max", "5000000\n");
  write("sys/fs/cgroup/pod/memory.max", "1000000\n");
  write("sys/fs/cgroup/pod/memory.current", "900000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 600000\ninactive_file 200000\nactive_file 100000\n");
  EXPECT_EQ(memory_limits(root).total_bytes, 1000000);
  EXPECT_EQ(memory_limits(root).free_bytes, 400000);
}

TEST_F(Resources, AVersionOneContainerSeesItsGroupAtTheTop) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 700000\n");
  EXPECT_EQ(memory_limits(root).free_bytes, 1200000);
}

TEST_F(Cores, FollowAVersionTwoQuota) {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_GE(usable_cores(root), 2);
  write("sys/fs/cgroup/cpu.max", "150000 100000\n");
  EXPECT_EQ(usable_cores(root), 1);
}

TEST_F(Cores, FollowAVersionOneQuota) {
  write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/job\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_GE(usable_cores(root), 2);
  write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "20000\n");
  EXPECT_EQ(usable_cores(root), 1);
}

TEST_F(Cores, FollowTheAffinityMask) {
  std::jthread([&] {
    cpu_set_t mask{};
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    EXPECT_EQ(usable_cores(root), 1);
  }).join();
}

TEST_F(Cores, CountThreadsOfOneCoreOnce) {
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/core_cpus_list", "0-1\n");
  }
  EXPECT_EQ(usable_cores(root), 1);
}

}  // namespace
}  // namespace nybble::cpu
