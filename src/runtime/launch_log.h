#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "runtime/instance.h"

namespace nybble {

// Tells the user which kernels have been launched. Copies share what has been said, and nothing is
// said twice.
class LaunchLog {
 public:
  // Notes an instance's launches, if the graph's options ask for a log.
  LaunchLog about(const CompiledGraph& compiled, const Instance& instance,
                  const Sizes& sizes) const;
  // Call it when they are launched.
  void write();

 private:
  struct Entry {
    std::string node;
    std::string launch;
  };

  std::shared_ptr<std::set<std::string>> written_ = std::make_shared<std::set<std::string>>();
  std::vector<Entry> entries_;
};

}  // namespace nybble
