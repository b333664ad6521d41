#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <vector>

#include "backends/cuda/cuda.h"
#include "core/numeric.h"
#include "graph/ops/binary.h"
#include "support/refusals.h"

namespace nybble::cuda {
namespace {

TEST(Targets, AreFoundByNameOrArchitecture) {
  EXPECT_EQ(describe_target("sm_90").name, "h100");
  EXPECT_EQ(describe_target("H200").architecture, 90);
  EXPECT_EQ(describe_target("RTX 4090").shared_bytes_per_block, 99 << 10);
  EXPECT_EQ(describe_target("sm_120").kind, DeviceKind::cuda);
  EXPECT_REFUSED(describe_target("sm_52"), "sm_52", "h100");
}

TEST(Loading, HonoursHiddenGpus) {
  const auto hide_with = [](const char* list) {
    setenv("CUDA_VISIBLE_DEVICES", list, 1);
    const bool refused = test::is_refused([] { open(); }, {"CUDA_VISIBLE_DEVICES"});
    std::_Exit(refused && !gpu_present() ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(hide_with(""), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(hide_with("-1"), testing::ExitedWithCode(0), "");
}

TEST(Loading, SaysWhyThereIsNoGpuToUse) { EXPECT_REFUSED(open(4096), "cannot use", "GPU"); }

class Gpu : public testing::Test {
 protected:
  static constexpr int64_t kCount = 100000;
  static constexpr int64_t kBytes = kCount * sizeof(uint16_t);

  void SetUp() override {
    if (!gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
    backend_ = open();
    stream_ = backend_->make_stream();
  }

  Memory filled_with(float value) const {
    const std::vector<uint16_t> host(kCount, encode_bf16(value));
    Memory memory = backend_->allocate(kBytes);
    backend_->copy(memory.get(), host.data(), kBytes, stream_.get());
    backend_->synchronize(stream_.get());
    return memory;
  }

  bool holds(const Memory& memory, float value, Stream stream) const {
    std::vector<uint16_t> host(kCount);
    backend_->copy(host.data(), memory.get(), kBytes, stream);
    backend_->synchronize(stream);
    return std::ranges::count(host, encode_bf16(value)) == kCount;
  }

  void add(const Memory& a, const Memory& b, const Memory& sum, Stream stream) const {
    const Node node{.op = BinaryOp::kName};
    const Operand array{DType::bf16, {kCount}};
    const KernelEntry& kernel = *std::ranges::find(kernels(), node.op, &KernelEntry::op);
    const PlanOrRejection plan = kernel.plan(
        {node, backend_->device(), ActivationMode::full, {array, array}, {nullptr}, {array}});
    backend_->run(backend_->find_launch(kernel.name), std::get<Plan>(plan),
                  {.inputs = {a.get(), b.get()},
                   .weights = {nullptr},
                   .outputs = {sum.get()},
                   .stream = stream});
  }

  std::shared_ptr<Backend> backend_;
  std::shared_ptr<void> stream_;
};

TEST_F(Gpu, HasALaunchForEveryKernel) {
  for (const KernelEntry& kernel : kernels())
    EXPECT_NE(backend_->find_launch(kernel.name), nullptr);
  EXPECT_REFUSED(backend_->find_launch("cuda.nothing"), "cuda.nothing");
}

TEST_F(Gpu, ReplaysAChainOfOverlappingLaunchesInOrder) {
  const Memory one = filled_with(1);
  const Memory even = filled_with(0);
  const Memory odd = filled_with(0);
  const auto recording = backend_->record([&](Stream stream) {
    for (int round = 0; round < 25; ++round) {
      add(even, one, odd, stream);
      add(odd, one, even, stream);
    }
  });
  EXPECT_TRUE(holds(even, 0, stream_.get()));
  recording->replay(stream_.get());
  recording->replay(stream_.get());
  EXPECT_TRUE(holds(even, 100, stream_.get()));
}

TEST_F(Gpu, RunsOnTheDefaultStreamOfAnotherThread) {
  const Memory two = filled_with(2);
  const Memory sum = filled_with(0);
  const auto added = backend_->make_event();
  std::thread([&] {
    add(two, two, sum, nullptr);
    added->mark(nullptr);
  }).join();
  added->precede(stream_.get());
  EXPECT_TRUE(holds(sum, 4, stream_.get()));
}

TEST_F(Gpu, LetsMemoryBeDroppedWhileItIsInUse) {
  const Memory one = filled_with(1);
  Memory sum = filled_with(0);
  for (int round = 0; round < 200; ++round) {
    const Memory next = backend_->allocate(kBytes);
    add(sum, one, next, stream_.get());
    sum = next;
  }
  EXPECT_TRUE(holds(sum, 200, stream_.get()));
}

TEST_F(Gpu, CarriesOnAfterAFailure) {
  EXPECT_REFUSED(backend_->allocate(2 * backend_->device().memory_bytes), "out of memory", "free");
  EXPECT_REFUSED(backend_->record([](Stream) { throw Error("no such step"); }), "no such step");
  EXPECT_TRUE(holds(filled_with(3), 3, stream_.get()));
}

}  // namespace
}  // namespace nybble::cuda
