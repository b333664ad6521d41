#include "backends/cpu/resources.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace nybble::cpu {
namespace {

// The number after the first `skipped` words of a file. "max" and -1 mean that there is no limit.
std::optional<int64_t> read_number(const std::string& path, int skipped = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i < skipped; ++i) file >> word;
  int64_t number = 0;
  return file >> number && number >= 0 ? std::optional(number) : std::nullopt;
}

// From a file with lines of the form "key number ...".
std::optional<int64_t> read_field(const std::string& path, std::string_view key) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word >> number;) {
    if (word == key) return number;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

// The process's cgroup and its ancestors, under a version 1 controller or, given "", under version
// 2. A container sees its own group as the topmost folder, and the deeper ones do not exist.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (text(",{},", controllers).find(text(",{},", controller)) == std::string::npos) continue;
    path += '/';
    for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      folders.push_back(text("{}/sys/fs/cgroup/{}{}/", root, controller, path.substr(0, end)));
    }
  }
  return folders;
}

// Two threads of one core share its vector units and its path to memory, so they count once.
int64_t cores_in_affinity_mask(const std::string& root) {
  std::array<cpu_set_t, 8> mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
  std::set<int64_t> first_siblings;
  for (int cpu = 0; cpu < 8 * static_cast<int>(sizeof mask); ++cpu) {
    if (!CPU_ISSET_S(cpu, sizeof mask, mask.data())) continue;
    const auto path = text("{}/sys/devices/system/cpu/cpu{}/topology/core_cpus_list", root, cpu);
    first_siblings.insert(read_number(path).value_or(cpu));
  }
  return std::ssize(first_siblings);
}

struct MemoryController {
  const char* name;
  const char* limit_file;
  const char* usage_file;
  const char* statistic_prefix;
};

constexpr std::array<MemoryController, 2> kMemoryControllers{{
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
    {"", "memory.max", "memory.current", ""},
}};

}  // namespace

int usable_cores(const std::string& root) {
  int64_t cores = cores_in_affinity_mask(root);
  // Rounded down: a team that overdraws its quota is stopped until the period ends.
  const auto apply_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    apply_quota(read_number(folder + "cpu.cfs_quota_us"),
                read_number(folder + "cpu.cfs_period_us"));
  }
  for (const std::string& folder : cgroup_folders(root, "")) {
    apply_quota(read_number(folder + "cpu.max"), read_number(folder + "cpu.max", 1));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

MemoryLimits memory_limits(const std::string& root) {
  const std::string meminfo = root + "/proc/meminfo";
  const int64_t installed_kib = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 1024;
  const int64_t total_kib = read_field(meminfo, "MemTotal:").value_or(installed_kib);
  MemoryLimits limits{total_kib * 1024,
                      read_field(meminfo, "MemAvailable:").value_or(total_kib) * 1024};

  for (const MemoryController& controller : kMemoryControllers) {
    for (const std::string& folder : cgroup_folders(root, controller.name)) {
      const std::optional<int64_t> limit = read_number(folder + controller.limit_file);
      if (!limit) continue;
      int64_t used = read_number(folder + controller.usage_file).value_or(0);
      for (const char* cache : {"active_file", "inactive_file"}) {
        const std::string key = text("{}{}", controller.statistic_prefix, cache);
        used -= read_field(folder + "memory.stat", key).value_or(0);
      }
      limits.total_bytes = std::min(limits.total_bytes, *limit);
      limits.free_bytes =
          std::min(limits.free_bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
  return limits;
}

}  // namespace nybble::cpu
