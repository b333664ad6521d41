#include "runtime/selection.h"

#include <gtest/gtest.h>

#include <array>
#include <map>

#include "backends/cuda/cuda.h"
#include "runtime/explain.h"
#include "support/refusals.h"
#include "support/test_decoder.h"

namespace nybble::test {
namespace {

// Asks for gate and up as one array, where the others take them apart.
PlanOrRejection plan_paired(const Problem& problem) {
  return Plan{.microseconds = problem.inputs[0].rows() > 4 ? 0.0 : 50.0,
              .weights = {{LinearOp::kUp, &dense_layout(), LinearOp::kGate}}};
}

PlanOrRejection plan_few(const Problem& problem) {
  if (problem.inputs[0].rows() > 4) return Rejection{"more than 4 rows"};
  return Plan{.microseconds = 1, .summary = "one tile"};
}

PlanOrRejection plan_any(const Problem& /*problem*/) { return Plan{.microseconds = 9}; }

class Selection : public testing::Test {
 protected:
  CompiledGraph compile(const CompileOptions& options) const {
    TestWeights weights;
    GraphBuilder b;
    b.output(
        b.linear(b.input("x", DType::f32, {b.symbol("tokens"), {32}}),
                 {.up = b.weight(weights.add_matrix("mlp.up.weight", 8, 32, Format::fp8)),
                  .gate = b.weight(weights.add_matrix("mlp.gate.weight", 8, 32, Format::fp8))}));
    return {b.finish(), {.name = "test device"}, kernels_, options};
  }

  // What became of each kernel.
  std::map<std::string, std::string> verdicts(const CompileOptions& options, int64_t tokens) const {
    const ExplainedNode node = explain(compile(options), {tokens}).nodes.at(0);
    std::map<std::string, std::string> all{{node.kernel, "chosen"}};
    for (const auto& [kernel, reason] : node.rejected) all[kernel] = reason;
    EXPECT_EQ(all.size(), kernels_.size());
    return all;
  }

 private:
  std::array<KernelEntry, 3> kernels_{{{"any", LinearOp::kName, plan_any},
                                       {"few", LinearOp::kName, plan_few},
                                       {"paired", LinearOp::kName, plan_paired}}};
};

TEST_F(Selection, TakesTheCheapestAndKeepsEveryReason) {
  auto at_one = verdicts({}, 1);
  EXPECT_EQ(at_one["few"], "chosen");
  EXPECT_EQ(at_one["any"], "no faster: an estimated 9.0 us against 1.0");
  EXPECT_EQ(verdicts({}, 5)["few"], "more than 4 rows");
}

TEST_F(Selection, KeepsTheLayoutChosenAtLoad) {
  auto loaded_for_one = verdicts({}, 5);
  EXPECT_EQ(loaded_for_one["any"], "chosen");
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "another layout", loaded_for_one["paired"]);
  EXPECT_EQ(verdicts({.typical_sizes = {5}}, 1)["paired"], "chosen");
  EXPECT_EQ(explain(compile({.typical_sizes = {5}}), {1}).nodes[0].weights.at(0).name,
            "mlp.gate+up.weight");
}

TEST_F(Selection, RunsAKernelAskedForByNameOrRefuses) {
  EXPECT_EQ(verdicts({.filter = {.forced = "any"}}, 1)["any"], "chosen");
  EXPECT_REFUSED(verdicts({.filter = {.forced = "few"}}, 5), "mlp.up", "test device",
                 "few: more than 4 rows", "any: few was asked for");
  EXPECT_REFUSED(compile({.filter = {.forced = "fastest"}}), "'fastest'");
}

TEST_F(Selection, LeavesOutExcludedKernels) {
  EXPECT_EQ(verdicts({.filter = {.excluded = {"f*"}}}, 1)["few"], "excluded by 'f*'");
  EXPECT_REFUSED(compile({.filter = {.excluded = {"*"}}}), "no linear kernel");
  EXPECT_REFUSED(compile({.filter = {.excluded = {"z*"}}}), "'z*'");
}

TEST_F(Selection, RefusesSizesThatCannotBe) {
  EXPECT_REFUSED(compile({}).schedule({}), "expected 1 sizes, found 0");
  EXPECT_REFUSED(compile({}).schedule({-1}), "tokens", "-1");
  EXPECT_REFUSED(compile({}).schedule({int64_t{1} << 60}), "too many elements");
}

TEST(Activations, ResolveByDeviceOrAreRefusedByName) {
  const auto resolved = [](DeviceKind kind, const CompileOptions& options) {
    return CompiledGraph({}, {.kind = kind}, {}, options).activations();
  };
  using enum ActivationMode;
  EXPECT_EQ(resolved(DeviceKind::cpu, {}), full);
  EXPECT_EQ(resolved(DeviceKind::cpu, {.language_model = true}), int8);
  EXPECT_EQ(resolved(DeviceKind::cuda, {.language_model = true}), full);
  EXPECT_EQ(resolved(DeviceKind::cpu, {.activations = checkpoint}), full);
  EXPECT_EQ(resolved(DeviceKind::cuda, {.activations = int8}), int8);
  EXPECT_REFUSED(resolved(DeviceKind::cpu, {.activations = fp8}), "'fp8'");
}

TEST(Explain, PlansForAGpuWithoutOneAndCountsATiedWeightOnce) {
  const Explanation report =
      explain({TestDecoder({}).graph, cuda::describe_target("h100"), cuda::kernels()}, {7});
  int64_t bytes = 0;
  for (const ExplainedNode& node : report.nodes) {
    EXPECT_TRUE(node.kernel.starts_with("cuda." + node.op)) << node.kernel;
    for (const ExplainedWeight& weight : node.weights) {
      if (!weight.shared) bytes += (weight.bytes + 255) / 256 * 256;
    }
  }
  EXPECT_EQ(bytes, report.weight_bytes);
  EXPECT_TRUE(report.nodes.back().weights.at(0).shared);
  EXPECT_EQ(report.nodes.back().outputs.at(0), (Shape{7, TestDecoder::kVocabulary}));
  EXPECT_EQ(report.nodes.at(2).name, "0.q+k+v");
  EXPECT_EQ(report.state_unit_bytes.paged, 2 * (2 * kPageTokens * TestDecoder::kHeadSize * 2));
  EXPECT_GT(report.activation_bytes, 0);
}

}  // namespace
}  // namespace nybble::test
