// The kernels of a mixture of experts overlap in time, so a fault in their hand-over shows only now
// and then.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "backends/cuda/cuda.h"
#include "backends/cuda/matmul/plan.h"
#include "graph/builder.h"
#include "runtime/executor.h"
#include "support/refusals.h"
#include "support/test_weights.h"

namespace nybble::test {
namespace {

constexpr int64_t kExperts = 32;
constexpr int64_t kHidden = 1024;
constexpr int64_t kWidth = 704;

// One layer, recorded on one of `kernels`.
class RecordedLayer {
 public:
  RecordedLayer(std::span<const KernelEntry> kernels, const char* kernel, int64_t tokens)
      : tokens_(tokens),
        x_(backend_->allocate(tokens * kHidden * 2)),
        logits_(backend_->allocate(tokens * kExperts * 4)),
        y_(backend_->allocate(tokens * kHidden * 2)) {
    const auto weights = std::make_shared<TestWeights>();
    GraphBuilder b;
    const auto experts = [&](const char* name, int64_t rows, int64_t columns) {
      return b.weight(weights->add({name, kExperts, rows, columns}, encoding_of(Format::nvfp4)));
    };
    const ValueId x = b.input("x", DType::bf16, {{tokens}, {kHidden}});
    const ValueId logits = b.input("logits", DType::f32, {{tokens}, {kExperts}});
    b.output(b.moe(x, logits,
                   {.up = experts("up", kWidth, kHidden),
                    .gate = experts("gate", kWidth, kHidden),
                    .down = experts("down", kHidden, kWidth)},
                   {.top_k = 4}));
    CompiledGraph compiled(b.finish(), backend_->device(), kernels, {.filter = {.forced = kernel}});
    recording_ = Executor(std::move(compiled), backend_, weights)
                     .record({}, {{x_.get(), logits_.get()}, {y_.get()}});
  }

  std::array<Tensor, 2> inputs(uint64_t seed) const {
    return {random_tensor({tokens_, kHidden}, seed).to(DType::bf16),
            random_tensor({tokens_, kExperts}, seed + 100)};
  }

  Tensor replay(const std::array<Tensor, 2>& inputs) const {
    Tensor y = Tensor::empty(DType::bf16, {tokens_, kHidden});
    backend_->copy(x_.get(), inputs[0].data, inputs[0].bytes(), stream_.get());
    backend_->copy(logits_.get(), inputs[1].data, inputs[1].bytes(), stream_.get());
    recording_->replay(stream_.get());
    backend_->copy(y.data, y_.get(), y.bytes(), stream_.get());
    backend_->synchronize(stream_.get());
    return y;
  }

 private:
  std::shared_ptr<Backend> backend_ = cuda::open();
  std::shared_ptr<void> stream_ = backend_->make_stream();
  int64_t tokens_;
  Memory x_, logits_, y_;
  std::unique_ptr<Recording> recording_;
};

TEST(OverlappedExperts, GiveTheSameBitsInEveryReplay) {
  if (!cuda::gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  for (const auto& [kernel, tokens] :
       {std::pair{cuda::kMoeStream, 1}, {cuda::kMoeStream, 7}, {cuda::kMoeOverlapped, 150}}) {
    const RecordedLayer layer(cuda::kernels(), kernel, tokens);
    const std::array inputs{layer.inputs(1), layer.inputs(2), layer.inputs(3)};
    const std::array first{layer.replay(inputs[0]), layer.replay(inputs[1]),
                           layer.replay(inputs[2])};
    ASSERT_NE(std::memcmp(first[0].data, first[1].data, first[0].bytes()), 0);
    for (int replay = 0; replay < 2000; ++replay) {
      const Tensor y = layer.replay(inputs.at(replay % 3));
      ASSERT_EQ(std::memcmp(y.data, first.at(replay % 3).data, y.bytes()), 0)
          << kernel << ", " << tokens << " tokens, replay " << replay;
    }
  }
}

// As if a warp of the first product never finished.
PlanOrRejection plan_one_arrival_too_many(const Problem& problem) {
  const auto entry = std::ranges::find(cuda::kernels(), cuda::kMoeOverlapped, &KernelEntry::name);
  Plan plan = std::get<Plan>(entry->plan(problem));
  auto parameters = plan.parameters<cuda::MatmulPlan>();
  ++parameters.tile_arrivals;
  plan.set_parameters(parameters);
  return plan;
}

TEST(OverlappedExperts, EndInAnErrorIfATileNeverArrives) {
  if (!cuda::gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  // The error ends the process's use of the GPU.
  const auto starve = [] {
    const KernelEntry faulty{cuda::kMoeOverlapped, MoeOp::kName, plan_one_arrival_too_many};
    const RecordedLayer layer({&faulty, 1}, cuda::kMoeOverlapped, 150);
    std::_Exit(is_refused([&] { layer.replay(layer.inputs(1)); }, {"CUDA"}) ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(starve(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace nybble::test
