#include "graph/passes/passes.h"

#include <gtest/gtest.h>

#include "graph/validate.h"
#include "support/interpreter.h"
#include "support/test_decoder.h"

namespace nybble::test {
namespace {

std::string ops_of(const Graph& graph) {
  std::string ops;
  for (const Node& node : graph.nodes) ops += (ops.empty() ? "" : " ") + node.op;
  return ops;
}

// Runs the passes, checks that the results stay the same, and gives the ops that are left.
std::string ops_after_passes(const Graph& graph, const std::shared_ptr<TestWeights>& weights,
                             const std::vector<Tensor>& inputs) {
  Graph rewritten = graph;
  run_passes(rewritten, DType::f32);
  validate(rewritten);
  const Sizes sizes(graph.symbols.size(), inputs[0].shape[0]);
  const std::vector<Tensor> before = Interpreter(graph, weights, 1).run(sizes, inputs);
  const std::vector<Tensor> after = Interpreter(rewritten, weights, 1).run(sizes, inputs);
  for (size_t i = 0; i < before.size(); ++i) EXPECT_LT(relative_error(after[i], before[i]), 1e-6);
  return ops_of(rewritten);
}

// The ops between a one-layer decoder's first norm and its attention.
std::string ops_before_attention(TestDecoder::Options options) {
  options.layers = 1;
  const TestDecoder model(options);
  const std::string ops = ops_after_passes(model.graph, model.weights, TestDecoder::inputs(0, 9));
  const size_t first = std::string_view("embedding rms_norm ").size();
  return ops.substr(first, ops.find(" attention") - first);
}

TEST(Passes, LeaveSevenNodesALayer) {
  const TestDecoder model({});
  const std::string layer = "rms_norm linear attention linear rms_norm linear linear ";
  EXPECT_EQ(ops_after_passes(model.graph, model.weights, TestDecoder::inputs(0, 9)),
            "embedding " + layer + layer + "rms_norm linear");
}

TEST(Passes, FuseWhatTheyCanAheadOfAttention) {
  EXPECT_EQ(ops_before_attention({.head_norms = false}), "linear");
  EXPECT_EQ(ops_before_attention({.query_bias = true, .other_biases = true}), "linear");
  EXPECT_EQ(ops_before_attention({.query_bias = true}), "linear linear linear concat");
  EXPECT_EQ(ops_before_attention({.value_format = Format::fp8}), "linear linear linear concat");
  EXPECT_EQ(ops_before_attention({.head_norms = false, .rotate_keys = false}),
            "linear reshape rope reshape linear reshape reshape linear concat");
}

TEST(Passes, HandleThousandsOfLayers) {
  TestDecoder model({.layers = 2000});
  run_passes(model.graph, DType::bf16);
  EXPECT_EQ(model.graph.nodes.size(), 7 * 2000 + 3);
  EXPECT_EQ(model.graph.weights.size(), 9 * 2000 + 3);
}

class SmallGraph : public testing::Test {
 protected:
  ValueId linear(const char* name, Format format = Format::nvfp4) {
    return b.linear(x, {b.weight(weights->add_matrix(name, 32, 32, format))});
  }

  std::string ops_giving(const std::vector<ValueId>& outputs) {
    for (const ValueId output : outputs) b.output(output);
    return ops_after_passes(b.finish(), weights, {random_tensor({3, 32}, 1)});
  }

  std::shared_ptr<TestWeights> weights = std::make_shared<TestWeights>();
  GraphBuilder b;
  ValueId x = b.input("x", DType::f32, {b.symbol("tokens"), {32}});
};

TEST_F(SmallGraph, FusesOneActivationIntoALinear) {
  EXPECT_EQ(ops_giving({b.activate(b.activate(linear("w"), Activation::gelu), Activation::relu2)}),
            "linear activate");
}

TEST_F(SmallGraph, KeepsALinearThatHasOtherUsers) {
  const ValueId y = linear("w");
  EXPECT_EQ(ops_giving({b.activate(y, Activation::silu), b.concat({y, linear("v")})}),
            "linear activate linear concat");
}

TEST_F(SmallGraph, KeepsAGateInAnotherEncodingApart) {
  const ValueId gate = linear("gate", Format::fp8);
  EXPECT_EQ(ops_giving({b.activate(gate, Activation::silu, linear("up"))}),
            "linear linear activate");
}

TEST_F(SmallGraph, FusesASumThatIsUsedBeforeItsNorms) {
  const ValueId sum = b.add(x, linear("w"));
  EXPECT_EQ(ops_giving({b.activate(sum, Activation::gelu), b.rms_norm(sum, kAbsent, 1),
                        b.rms_norm(sum, kAbsent, 2), sum}),
            "linear rms_norm activate rms_norm");
}

TEST_F(SmallGraph, DropsWhatNoOutputNeeds) {
  b.rms_norm(linear("unused"), kAbsent, 1);
  EXPECT_EQ(ops_giving({linear("w")}), "linear");
}

TEST_F(SmallGraph, CastsOnlyAtItsEdgesAndWhereAnOpNeedsF32) {
  const ValueId half = b.input("half", DType::f16, {b.symbol("tokens"), {32}});
  const WeightId experts = b.weight(weights->add({"e", 32, 32, 32}, encoding_of(Format::fp8)));
  const ValueId router = linear("router");
  const ValueId mixed = b.moe(b.quantize(half, {}), router, {.up = experts, .down = experts}, {});
  b.output(b.add(mixed, x));
  Graph graph = b.finish();
  run_passes(graph, DType::bf16);
  validate(graph);

  std::string typed;
  for (const Node& node : graph.nodes) {
    typed += node.op + ":" + std::string(to_string(graph.values[node.outputs[0]].type.dtype)) + " ";
  }
  EXPECT_EQ(typed,
            "cast:bfloat16 linear:bfloat16 quantize:float16 cast:bfloat16 cast:float32 "
            "moe:bfloat16 binary:bfloat16 cast:float16 ");
}

}  // namespace
}  // namespace nybble::test
