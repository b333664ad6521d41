// The matrix kernels on cards smaller than the one that they were tuned on.

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "backends/cuda/cuda.h"
#include "backends/cuda/matmul/plan.h"
#include "conformance/harness.h"
#include "support/wrapped_backend.h"

namespace nybble::test {
namespace {

struct Limits {
  int processors;
  int64_t shared_bytes_per_block;
};

class SmallCard : public testing::TestWithParam<Limits> {
 protected:
  static Device shrunk(Device device) {
    device.processors = std::min(device.processors, GetParam().processors);
    device.shared_bytes_per_block =
        std::min(device.shared_bytes_per_block, GetParam().shared_bytes_per_block);
    return device;
  }

  static Cases matmul_cases() {
    Cases cases;
    add_linear_cases(cases, DType::bf16);
    add_moe_cases(cases, DType::bf16);
    std::erase_if(cases, [](const Case& test) {
      return !test.node().is<LinearOp>() && !test.node().is<MoeOp>();
    });
    return cases;
  }
};

void expect_within_limits(const Choice& choice, const Device& device) {
  SCOPED_TRACE(choice.kernel->name + ": " + choice.plan.summary);
  const auto plan = choice.plan.parameters<cuda::MatmulPlan>();
  for (const cuda::Product& product : {plan.first, plan.second}) {
    const int together = product.light ? 2 : 1;
    EXPECT_LE(together * product.shared_bytes, device.shared_bytes_per_block);
    // Only few-token blocks, which wait for no other, may outnumber the multiprocessors.
    EXPECT_TRUE(product.blocks <= together * device.processors ||
                choice.kernel->name == cuda::kMoeStream);
  }
}

TEST_P(SmallCard, EveryCaseHasAPlanWithinItsLimits) {
  const Device device = shrunk(cuda::describe_target("h100"));
  for (const Case& test : matmul_cases()) {
    SCOPED_TRACE(test.name);
    for (const Step& step : test.steps) {
      const Problem problem = problem_for(test, step, device, ActivationMode::full);
      expect_within_limits(select_kernel(problem, cuda::kernels()), device);
    }
  }
}

TEST_P(SmallCard, ItsPlansMatchTheReference) {
  if (!cuda::gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  class Shrunk : public WrappedBackend {
   public:
    using WrappedBackend::WrappedBackend;
    const Device& device() const override { return device_; }

   private:
    Device device_ = shrunk(WrappedBackend::device());
  } backend(cuda::open());

  const Cases cases = matmul_cases();
  for (size_t i = 0; i < cases.size(); i += 11) {  // A sample, to keep it quick.
    for (const std::string& failure : run_case(cases[i], backend, cuda::kernels())) {
      ADD_FAILURE() << failure;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, SmallCard, testing::Values(Limits{78, 227 << 10}, Limits{132, 99 << 10}),
                         [](const auto& info) {
                           return "cuda_" + std::to_string(info.param.processors) + "_processors_" +
                                  std::to_string(info.param.shared_bytes_per_block >> 10) + "_kib";
                         });

}  // namespace
}  // namespace nybble::test
