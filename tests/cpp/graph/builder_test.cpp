#include "graph/builder.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "graph/json.h"
#include "graph/shapes.h"
#include "graph/validate.h"
#include "graph/weights.h"
#include "support/interpreter.h"
#include "support/refusals.h"
#include "support/test_decoder.h"

namespace nybble::test {
namespace {

class Builder : public testing::Test {
 protected:
  WeightId matrix(const char* name, int64_t matrices, int64_t rows, int64_t columns) {
    return b.weight(source->add({name, matrices, rows, columns}, encoding_of(Format::nvfp4)));
  }

  std::shared_ptr<TestWeights> source = std::make_shared<TestWeights>();
  GraphBuilder b;
  Dim s = b.symbol("s");
  ValueId x = b.input("x", DType::bf16, {s, {64}});
};

TEST_F(Builder, InfersAnAxisOverSymbolicSizes) {
  const Dim frames = b.symbol("frames");
  const ValueId image = b.input("image", DType::f16, {frames, s, {32}, {64}});
  EXPECT_EQ(b.type(b.reshape(image, {frames, s, {-1}})).shape.back(), Dim{2048});
  EXPECT_EQ(b.type(b.reshape(image, {{-1}, {16}})).shape.front(), (Dim{128, {0, 1}}));
  EXPECT_REFUSED(b.reshape(image, {{-1}, {5}}), "[frames, s, 32, 64]", "[-1, 5]");
  EXPECT_REFUSED(b.reshape(x, {frames, {-1}}), "cannot view");
  EXPECT_REFUSED(b.reshape(x, {{-1}, {-1}}), "reshape");
  EXPECT_REFUSED(b.reshape(x, {{0}, {-1}}), "cannot view");
}

TEST_F(Builder, NamesWhatItRefuses) {
  b.set_scope("layer");
  const ValueId ids = b.input("ids", DType::i32, {s});
  const WeightId w = matrix("w.weight", 1, 48, 64);
  EXPECT_REFUSED(b.linear(x, {matrix("v.weight", 1, 48, 32)}), "v: x", "32", "[s, 64]");
  EXPECT_REFUSED(b.linear(x, {w, matrix("g", 1, 40, 64)}), "gate (g)", "[48, 64]", "[40, 64]");
  EXPECT_REFUSED(b.linear(x, {.up = w, .up_bias = matrix("b", 1, 1, 40)}), "(b)", "48", "40");
  EXPECT_REFUSED(b.linear(x, {w}, {Activation::clamped_swiglu}), "needs a gate");
  EXPECT_REFUSED(b.linear(ids, {w}), "float", "int32");
  EXPECT_REFUSED(b.linear(x, {}), "layer.linear: up", "none");
  EXPECT_REFUSED(b.add(x, 99), "layer.binary: b", "99");
  EXPECT_REFUSED(b.add(x, b.linear(x, {w})), "[s, 64]", "[s, 48]");
  EXPECT_REFUSED(b.concat({}), "concat", "found none");
  EXPECT_REFUSED(b.concat({x, b.reshape(x, {{64}, s})}), "expected shape");
  EXPECT_REFUSED(b.quantize(x, {Format::bf16}), "4-bit or 8-bit");
  EXPECT_REFUSED(b.rms_norm(x, kAbsent, NAN), "epsilon");
  EXPECT_REFUSED(b.attention(x, {ids, ids, ids, ids}, {.heads = 3, .kv_heads = 2}), "3 and 2");

  const ValueId logits = b.input("logits", DType::f32, {s, {4}});
  const MoeWeights experts{.up = matrix("up", 4, 48, 64), .down = matrix("down", 4, 64, 48)};
  EXPECT_REFUSED(b.moe(x, logits, experts, {.top_k = 5}), "top_k", "1 to 4", "5");
  EXPECT_REFUSED(b.moe(x, x, experts, {}), "router logits", "[s, 4]");
  EXPECT_REFUSED(b.moe(x, logits, {.up = experts.up, .down = experts.up}, {}), "[4, 64, 48]");
}

TEST_F(Builder, RefusesWhatIsPastItsLimits) {
  EXPECT_REFUSED(b.input("deep", DType::f32, std::vector<Dim>(kMaxRank + 1)), "deep", "32");
  EXPECT_REFUSED(b.input("negative", DType::f32, {{-2}}), "negative", "-2");
  EXPECT_REFUSED(b.input("foreign", DType::f32, {{1, {7}}}), "foreign", "symbols");
  EXPECT_REFUSED(matrix("empty", 1, 0, 64), "empty", "[1, 0, 64]");
  const ValueId huge = b.input("huge", DType::f32, {{int64_t{1} << 40}, {int64_t{1} << 40}});
  EXPECT_REFUSED(b.reshape(huge, {{-1}}), "too many elements");
}

TEST_F(Builder, GivesEqualWeightsOneId) {
  EXPECT_EQ(matrix("w", 1, 48, 64), matrix("w", 1, 48, 64));
  EXPECT_NE(matrix("w", 1, 48, 64), matrix("w", 1, 40, 64));
}

TEST_F(Builder, WidensExpertsThatDifferInEncoding) {
  const Warnings warnings;
  const std::array parts{source->add_matrix("0.up", 48, 64, Format::nvfp4),
                         source->add_matrix("1.up", 48, 64, Format::fp8)};
  const WeightId up = b.weight(stack_weights("up", parts));
  EXPECT_TRUE(warnings.contain("1.up"));
  const ValueId logits = b.input("logits", DType::f32, {s, {2}});
  b.moe(x, logits, {.up = up, .gate = matrix("gate", 2, 48, 64), .down = matrix("down", 2, 64, 48)},
        {});
  EXPECT_TRUE(warnings.contain("gate"));

  const Graph graph = b.finish();
  EXPECT_EQ(graph.weights[graph.nodes[0].weights[MoeOp::kGate]].format, Format::bf16);
  const WeightReader reader(source);
  const Tensor stack = dequantize(reader, graph.weights[up]);
  const Tensor second = Tensor::borrow(DType::f32, {48, 64}, stack.as<float>() + 48 * 64);
  EXPECT_LT(relative_error(second, dequantize(reader, parts[1])), 0x1p-8);
}

TEST_F(Builder, SelectsRowsOfEachMatrix) {
  const Weight stored = source->add({"gate_up", 3, 10, 32}, encoding_of(Format::mxfp4));
  const WeightReader reader(source);
  const Tensor all = dequantize(reader, stored);
  const Tensor odd = dequantize(reader, select_rows(stored, 1, 5, 2));
  for (size_t row = 0; row < 15; ++row) {
    EXPECT_TRUE(std::ranges::equal(floats(odd).subspan(row * 32, 32),
                                   floats(all).subspan((2 * row + 1) * 32, 32)));
  }
  EXPECT_REFUSED(select_rows(stored, 2, 5, 2), "gate_up");
}

TEST_F(Builder, FindsSizesFromTheInputsShapes) {
  const Dim both = product(std::array{s, b.symbol("t"), Dim{2}});
  b.input("y", DType::f32, {both});
  const Graph graph = b.finish();
  const auto sizes = [&](const Shape& first, const Shape& second) {
    return sizes_for_inputs(graph, std::array{first, second});
  };
  EXPECT_EQ(sizes({3, 64}, {30}), (Sizes{3, 5}));
  EXPECT_REFUSED(sizes({3, 64}, {31}), "y", "2*s*t", "[31]");
  EXPECT_REFUSED(sizes({3, 65}, {30}), "x", "[3, 65]");
  EXPECT_REFUSED(sizes({3}, {30}), "x", "[s, 64]");
  EXPECT_REFUSED(sizes({0, 64}, {0}), "'t'");
}

TEST(Json, KeepsAGraphsMeaning) {
  const TestDecoder model({.query_bias = true});
  const std::string json = to_json(model.graph);
  const Graph read = graph_from_json(json);
  EXPECT_EQ(to_json(read), json);
  const auto logits = [&](const Graph& graph) {
    return Interpreter(graph, model.weights, 1).run({5}, TestDecoder::inputs(0, 5))[0];
  };
  EXPECT_EQ(relative_error(logits(read), logits(model.graph)), 0);
}

TEST(Json, RefusesADamagedGraph) {
  const Graph good = TestDecoder({.layers = 1}).graph;
  const auto read_after = [&](void (*damage)(Graph&)) {
    Graph graph = good;
    damage(graph);
    return graph_from_json(to_json(graph));
  };
  EXPECT_REFUSED(graph_from_json(to_json(good).substr(0, 500)), "not a graph");
  EXPECT_REFUSED(graph_from_json(std::string(100000, '[') + std::string(100000, ']')), "graph");
  EXPECT_REFUSED(read_after([](Graph& g) { g.nodes[1].op = "conv"; }), "unknown op 'conv'");
  EXPECT_REFUSED(read_after([](Graph& g) { std::swap(g.nodes[0], g.nodes[1]); }), "before");
  EXPECT_REFUSED(read_after([](Graph& g) { g.nodes[1].weights[0] = 500; }), "500");
  EXPECT_REFUSED(read_after([](Graph& g) { g.nodes[0].attributes["dtype"] = 0.5; }), "attribute");
  EXPECT_REFUSED(read_after([](Graph& g) { g.values.back().type.shape.pop_back(); }), "outputs");
  EXPECT_REFUSED(read_after([](Graph& g) { g.weights[0].slices[0].first_row = 1; }), "outside");
  EXPECT_REFUSED(read_after([](Graph& g) { g.weights[0].encoding.group = -1; }), "encoding");
}

}  // namespace
}  // namespace nybble::test
