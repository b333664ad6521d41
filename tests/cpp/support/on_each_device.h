#pragma once

#include <gtest/gtest.h>

#include <string>

#include "nybble/context.h"

namespace nybble::test {

// A suite that runs on the CPU and on the GPU, and is skipped for a GPU that is not there.
class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !has_gpu()) GTEST_SKIP() << "no GPU";
  }
};

#define NYBBLE_TEST_ON_EACH_DEVICE(suite)                             \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values("cpu", "cuda"), \
                           [](const auto& device) { return device.param; })

}  // namespace nybble::test
