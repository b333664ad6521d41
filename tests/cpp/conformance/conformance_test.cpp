// Every kernel of every back end against its op's reference. To run a part:
//
//   test_conformance --gtest_filter='*cuda_linear'
//   test_conformance --gtest_filter='*cuda_*_as_a100'

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <string>
#include <tuple>

#include "backends/cpu/cpu.h"
#include "backends/cpu/instruction_sets.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/targets.h"
#include "conformance/harness.h"
#include "graph/op.h"
#include "nybble/error.h"
#include "runtime/packing.h"
#include "support/interpreter.h"

namespace nybble::test {
namespace {

std::span<const KernelEntry> kernels_of(DeviceKind kind) {
  return kind == DeviceKind::cpu ? cpu::kernels() : cuda::kernels();
}

std::vector<std::string> ops_with_kernels() {
  std::vector<std::string> ops;
  for (const OpDefinition& op : op_definitions()) {
    if (!op.view) ops.emplace_back(op.name);
  }
  return ops;
}

Cases cases_of(const std::string& op, const Device& device) {
  Cases found = all_cases(device.compute_dtype());
  std::erase_if(found, [&](const Case& test) {
    // The passes hand codes only to a card with FP8 tensor cores.
    const bool needs_fp8 = test.node().is<LinearOp>() && test.node().as<LinearOp>().input_amax != 0;
    return test.node().op != op || (needs_fp8 && device.architecture < 89);
  });
  return found;
}

class Kernels : public testing::TestWithParam<std::tuple<DeviceKind, std::string>> {
 protected:
  static DeviceKind kind() { return std::get<DeviceKind>(GetParam()); }
  static const std::string& op() { return std::get<std::string>(GetParam()); }

  static Cases cases(const Device& device) { return cases_of(op(), device); }

  // The CPU is described with every instruction set, so that no kernel drops out of the plans.
  static Device planned_device() {
    if (kind() == DeviceKind::cuda) return cuda::describe_target("h100");
    Device device = cpu::open()->device();
    device.instruction_sets = ~0U;
    return device;
  }

  // Every card that can be named, or a CPU for each instruction set that may be the best.
  static std::vector<Device> known_devices() {
    const bool cards = kind() == DeviceKind::cuda;
    std::vector devices(cards ? cuda::kTargets.size() : cpu::kInstructionSets.size(),
                        planned_device());
    for (size_t i = 0; i < devices.size(); ++i) {
      if (cards) devices[i] = cuda::describe_target(cuda::kTargets.at(i).name);
      devices[i].instruction_sets <<= i;
    }
    return devices;
  }

  // Calls visit(case, problem, kernel, plan) for each kernel that accepts each step.
  static void for_each_plan(auto visit) {
    const Device device = planned_device();
    for (const Case& test : cases(device)) {
      for (const ActivationMode mode : modes_for(test, device)) {
        for (const Step& step : test.steps) {
          const Problem problem = problem_for(test, step, device, mode);
          for (const KernelEntry& kernel : kernels_of(kind())) {
            if (kernel.op != op()) continue;
            const PlanOrRejection result = kernel.plan(problem);
            if (const Plan* plan = std::get_if<Plan>(&result)) visit(test, problem, kernel, *plan);
          }
        }
      }
    }
  }
};

void expect_conformance(Backend& backend, const std::string& op) {
  for (const Case& test : cases_of(op, backend.device())) {
    for (const std::string& failure : run_case(test, backend, kernels_of(backend.device().kind))) {
      ADD_FAILURE() << failure;
    }
  }
}

TEST_P(Kernels, MatchTheReference) {
  if (kind() == DeviceKind::cuda && !cuda::gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  expect_conformance(*(kind() == DeviceKind::cpu ? cpu::open() : cuda::open()), op());
}

// The GPU stands in for the cards at both ends of the portable path.
class OtherCards : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(OtherCards, MatchTheReference) {
  if (!cuda::gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
  const auto& [op, target] = GetParam();
  if (target != "a100" && cuda::open()->device().architecture < 90) GTEST_SKIP() << "needs sm_90";
  expect_conformance(*cuda::open(0, target), op);
}

std::string name_with_card(const testing::TestParamInfo<OtherCards::ParamType>& info) {
  return "cuda_" + std::get<0>(info.param) + "_as_" + std::get<1>(info.param);
}

INSTANTIATE_TEST_SUITE_P(Conformance, OtherCards,
                         testing::Combine(testing::ValuesIn(ops_with_kernels()),
                                          testing::Values("a100", "rtx5090")),
                         name_with_card);
INSTANTIATE_TEST_SUITE_P(Library, OtherCards, testing::Values(std::tuple("linear", "b200")),
                         name_with_card);

// As in a model: the layouts are settled at the first size and must serve all the others.
TEST_P(Kernels, CoverEveryCaseFromOneCopyOfTheWeights) {
  for (const Device& device : known_devices()) {
    const Cases all = cases(device);
    EXPECT_FALSE(all.empty());
    for (const Case& test : all) {
      for (const ActivationMode mode : modes_for(test, device)) {
        try {
          const CompiledGraph compiled(test.graph, device, kernels_of(kind()),
                                       {.activations = mode});
          for (const Step& step : test.steps) compiled.schedule(step.sizes);
        } catch (const Error& error) {
          ADD_FAILURE() << test.name << ": " << error.what();
        }
      }
    }
  }
}

TEST_P(Kernels, AreEachChosenForSomeCaseOnSomeDevice) {
  std::set<std::string> chosen;
  for (const Device& device : known_devices()) {
    for (const Case& test : cases(device)) {
      for (const ActivationMode mode : modes_for(test, device)) {
        for (const Step& step : test.steps) {
          const Problem problem = problem_for(test, step, device, mode);
          if (problem.outputs[0].count() == 0) continue;
          try {
            chosen.insert(select_kernel(problem, kernels_of(kind())).kernel->name);
          } catch (const Error&) {
            continue;  // Not every card can run every case.
          }
        }
      }
    }
  }
  for (const KernelEntry& kernel : kernels_of(kind())) {
    if (kernel.op != op()) continue;
    // These pay only at sizes too large for a case. The tests of whole models see them chosen.
    if (kernel.name.ends_with(".fp4") || kernel.name.ends_with(".cublaslt")) continue;
    EXPECT_TRUE(chosen.contains(kernel.name)) << kernel.name;
  }
}

// Packing may round, as the kernels' decoding may. Padding must be zero.
void expect_round_trip(const Layout& layout, const Encoding& encoding, int64_t columns) {
  const auto source = std::make_shared<TestWeights>();
  const int64_t rows = 2 * layout.panel_rows() - 1;
  const Weight weight = source->add({"w", 1, rows, columns}, encoding);
  const WeightReader reader(source);
  const Packing packing(layout, weight, nullptr);
  const Tensor packed = Tensor::empty(DType::u8, {packing.bytes()});
  packing.pack(reader, 0, 0, packing.panels_per_matrix(), packed.as<std::byte>());

  const Tensor values =
      Tensor::empty(DType::f32, {packing.panels_per_matrix(), layout.panel_rows(), columns});
  for (int64_t panel = 0; panel < packing.panels_per_matrix(); ++panel) {
    layout.unpack(packed.as<std::byte>() + panel * packing.panel_bytes(), encoding, columns,
                  values.as<float>() + panel * layout.panel_rows() * columns);
  }
  SCOPED_TRACE(testing::Message() << layout.name() << ", " << to_string(encoding) << ", "
                                  << columns);
  EXPECT_LE(relative_error(values, dequantize(reader, weight)), rounding_tolerance(DType::bf16));
  const std::span<float> padding = floats(values).subspan(rows * columns);
  EXPECT_EQ(std::ranges::count(padding, 0.0F), std::ssize(padding));
}

TEST_P(Kernels, UseLayoutsThatRoundTrip) {
  std::set<std::tuple<const Layout*, std::string, int64_t>> seen;
  for_each_plan([&](const Case&, const Problem& problem, const KernelEntry&, const Plan& plan) {
    for (const WeightUse& use : weight_uses(problem, plan)) {
      const Weight& weight = *problem.weights[use.slot];
      if (seen.emplace(use.layout, to_string(weight.encoding), weight.columns).second) {
        expect_round_trip(*use.layout, weight.encoding, weight.columns);
      }
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Conformance, Kernels,
                         testing::Combine(testing::Values(DeviceKind::cpu, DeviceKind::cuda),
                                          testing::ValuesIn(ops_with_kernels())),
                         [](const auto& info) {
                           return std::string(to_string(std::get<0>(info.param))) + "_" +
                                  std::get<1>(info.param);
                         });

}  // namespace
}  // namespace nybble::test
