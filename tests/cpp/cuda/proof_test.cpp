#include "backends/cuda/proof.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "backends/cuda/cuda.h"
#include "support/refusals.h"

namespace nybble::cuda {
namespace {

namespace fs = std::filesystem;

class ProofChild : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(folder_); }

  std::string failure(const std::string& script, int milliseconds = 20'000) const {
    return failure_of(
        {{"/bin/sh", "-c", script}, folder_ / "verdict", std::chrono::milliseconds(milliseconds)});
  }

  fs::path folder_ = fs::temp_directory_path() / ("nybble-proof-" + std::to_string(getpid()));
};

TEST_F(ProofChild, RunsOnceIfItPasses) {
  EXPECT_EQ(failure("echo started; echo passed"), "");
  EXPECT_EQ(failure("echo started; echo wrong"), "");
}

TEST_F(ProofChild, RunsOnceIfItFails) {
  const std::string first = failure("echo started; echo wrong >&2");
  EXPECT_EQ(first, "wrong; to try again, delete " + (folder_ / "verdict").string());
  EXPECT_EQ(failure("echo started; echo passed"), first);
}

TEST_F(ProofChild, FailsIfItDies) {
  EXPECT_TRUE(failure("echo started; kill -KILL $$").starts_with("it crashed"));
}

TEST_F(ProofChild, FailsIfItHangs) {
  EXPECT_NE(failure("echo started; exec sleep 60", 200).find("did not finish"), std::string::npos);
}

TEST_F(ProofChild, RunsAgainIfItNeverGotTheGpu) {
  EXPECT_EQ(failure("echo busy"), "it could not start: busy");
  EXPECT_TRUE(failure_of({{folder_ / "absent"}, folder_ / "verdict"}).starts_with("it could not"));
  EXPECT_EQ(failure("echo started; echo passed"), "");
}

TEST(NativeFp4, AgreesWithThePortableKernels) {
  if (!gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  const int architecture = open_unproven(0)->device().architecture;
  if (architecture != 90 && architecture / 10 != 12) GTEST_SKIP() << "needs sm_90 or sm_120";
  for (const char* target : {"rtx5090", "b200"}) compare_with_portable(open_unproven(0, target));
}

TEST(StandIn, HasItsOwnSizeAndOnlyWhatBothCardsHave) {
  const Device device = imitate(describe_target("h100"), describe_target("RTX 4090"));
  EXPECT_EQ(device.architecture, 89);
  EXPECT_EQ(device.processors, 132);
  EXPECT_EQ(device.shared_bytes_per_block, 99 << 10);
  EXPECT_EQ(imitate(describe_target("sm_120"), describe_target("a100")).shared_bytes_per_block,
            99 << 10);
  EXPECT_REFUSED(imitate(describe_target("a100"), describe_target("sm_89")), "a100", "rtx4090");
  EXPECT_REFUSED(imitate(describe_target("b200"), describe_target("h100")), "b200", "h100");
}

}  // namespace
}  // namespace nybble::cuda
