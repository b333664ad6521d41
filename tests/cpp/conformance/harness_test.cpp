// The suite is worth only what it catches, so here it meets kernels that are broken on purpose.

#include "conformance/harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/cpu.h"
#include "graph/ops/cast.h"
#include "support/wrapped_backend.h"

namespace nybble::test {
namespace {

constexpr int64_t kCount = 100000;
constexpr int64_t kScratchBytes = 64;

using Fault = std::function<void(const LaunchArgs& args, float* output)>;

// Its one kernel copies its input, then makes a mistake.
class FaultyBackend final : public WrappedBackend {
 public:
  explicit FaultyBackend(Fault fault) : WrappedBackend(cpu::open()), fault_(std::move(fault)) {}

  Launch find_launch(std::string_view /*kernel*/) const override { return nullptr; }
  void run(Launch /*launch*/, const Plan& /*plan*/, const LaunchArgs& args) override {
    std::memcpy(args.outputs[0], args.inputs[0], kCount * sizeof(float));
    fault_(args, static_cast<float*>(args.outputs[0]));
  }

 private:
  Fault fault_;
};

std::string verdict(Fault fault) {
  const std::array kernels{
      KernelEntry{"copy", CastOp::kName, [](const Problem&) -> PlanOrRejection {
                    return Plan{.workspace_bytes = kScratchBytes, .counter_bytes = kScratchBytes};
                  }}};
  GraphBuilder b;
  b.cast(b.input("x", DType::f32, {{kCount}}), DType::f32);
  Cases cases;
  FaultyBackend backend(std::move(fault));
  const std::vector<std::string> failures =
      run_case(add_case(cases, {.tolerance = kMoeTolerance, .steps = {{}}}, b), backend, kernels);
  return failures.empty() ? "" : failures[0];
}

float* as_floats(const void* address) { return static_cast<float*>(const_cast<void*>(address)); }

TEST(Harness, CatchesEachKindOfMistake) {
  EXPECT_EQ(verdict([](auto&, float*) {}), "");
  const std::vector<std::pair<const char*, Fault>> faults{
      {"relative error 0.01",
       [](auto&, float* y) { std::for_each_n(y, kCount, [](float& v) { v *= 1.01F; }); }},
      {"column 77", [](auto&, float* y) { y[77] += 1; }},
      {"nan", [](auto& args, float* y) { y[0] += 0 * *as_floats(args.workspace); }},
      {"nan", [](auto& args, float* y) { y[0] += 0 * as_floats(args.inputs[0])[kCount]; }},
      {"outside an output", [](auto&, float* y) { y[kCount] = 0; }},
      {"outside its workspace", [](auto& args, float*) { as_floats(args.workspace)[-1] = 0; }},
      {"counters", [](auto& args, float*) { *as_floats(args.counters) = 1; }},
      {"changed an input", [](auto& args, float*) { *as_floats(args.inputs[0]) = 0; }},
      {"other bits", [runs = 0.0F](auto&, float* y) mutable { y[0] += 1e-4F * runs++; }},
  };
  for (const auto& [words, fault] : faults) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, verdict(fault));
  }
}

}  // namespace
}  // namespace nybble::test
