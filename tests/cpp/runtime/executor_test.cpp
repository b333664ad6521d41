#include "runtime/executor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/targets.h"
#include "graph/ops/rms_norm.h"
#include "support/interpreter.h"
#include "support/refusals.h"
#include "support/test_decoder.h"
#include "support/wrapped_backend.h"

namespace nybble::test {
namespace {

constexpr double kLogitsTolerance = 2e-2;

class Execution : public testing::TestWithParam<DeviceKind> {
 protected:
  // A call's arrays in the device's memory.
  struct Arrays {
    Addresses addresses;
    std::vector<Tensor> outputs;
    std::vector<Memory> memory;
  };

  static bool on_cpu() { return GetParam() == DeviceKind::cpu; }

  void SetUp() override {
    if (!on_cpu() && !cuda::gpu_present()) GTEST_SKIP() << "needs an NVIDIA GPU";
    backend = std::make_shared<WrappedBackend>(on_cpu() ? cpu::open() : cuda::open());
    stream = backend->make_stream();
  }

  void load(const Graph& graph, const std::shared_ptr<const WeightSource>& source) {
    executor.emplace(
        CompiledGraph(graph, backend->device(), on_cpu() ? cpu::kernels() : cuda::kernels()),
        backend, source);
    executor->allocate_state({.paged = 1});
  }

  Arrays upload(const Sizes& sizes, const std::vector<Tensor>& inputs, int64_t misalignment = 0) {
    Arrays arrays;
    const auto allocate = [&](int64_t bytes) -> std::byte* {
      if (bytes == 0) return nullptr;
      return arrays.memory.emplace_back(backend->allocate(bytes + misalignment)).get() +
             misalignment;
    };
    for (const Tensor& input : inputs) {
      std::byte* address = allocate(input.bytes());
      if (address != nullptr) backend->copy(address, input.data, input.bytes(), stream.get());
      arrays.addresses.inputs.push_back(address);
    }
    for (const ValueId id : executor->graph().outputs) {
      const ValueType& type = executor->graph().values[id].type;
      arrays.outputs.push_back(Tensor::empty(type.dtype, evaluate(type.shape, sizes)));
      arrays.addresses.outputs.push_back(allocate(arrays.outputs.back().bytes()));
    }
    backend->synchronize(stream.get());
    return arrays;
  }

  std::vector<Tensor> download(const Arrays& arrays) {
    for (size_t i = 0; i < arrays.outputs.size(); ++i) {
      if (arrays.outputs[i].bytes() == 0) continue;
      backend->copy(arrays.outputs[i].data, arrays.addresses.outputs[i], arrays.outputs[i].bytes(),
                    stream.get());
    }
    backend->synchronize(stream.get());
    return arrays.outputs;
  }

  std::vector<Tensor> run(const Sizes& sizes, const std::vector<Tensor>& inputs,
                          int64_t misalignment = 0) {
    const Arrays arrays = upload(sizes, inputs, misalignment);
    executor->run(sizes, arrays.addresses, stream.get());
    return download(arrays);
  }

  Tensor logits(int32_t first_position, int32_t tokens) {
    return run({tokens}, TestDecoder::inputs(first_position, tokens))[0];
  }

  const TestDecoder model{{.query_bias = true, .other_biases = true}};
  std::shared_ptr<WrappedBackend> backend;
  std::shared_ptr<void> stream;
  std::optional<Executor> executor;
};

TEST_P(Execution, MatchesThePlainGraphOverPrefillAndDecode) {
  load(model.graph, model.weights);
  const Interpreter interpreter(model.graph, model.weights, 1);
  int32_t position = 0;
  for (const int32_t tokens : {5, 1, 1, 40, 1, 5}) {
    const Tensor expected = interpreter.run({tokens}, TestDecoder::inputs(position, tokens))[0];
    EXPECT_LT(relative_error(logits(position, tokens), expected), kLogitsTolerance);
    position += tokens;
  }
}

// A sum of three terms, one of them gated, then its norm and a linear layer. All three are outputs.
Graph norm_then_linear(TestWeights& weights, int64_t width) {
  GraphBuilder b;
  const Dim tokens = b.symbol("tokens");
  const auto term = [&](const char* name) { return b.input(name, DType::bf16, {tokens, {width}}); };
  const std::vector<ValueId> outputs = b.node(
      RmsNormOp{},
      {term("x"), term("residual"), term("extra"), b.input("gate", DType::f32, {tokens, {1}})},
      {b.weight(weights.add_vectors("gain", 1, width))});
  b.output(
      b.linear(outputs[RmsNormOp::kNormed],
               {.up = b.weight(weights.add({"up", 1, 200, width}, encoding_of(Format::nvfp4)))}));
  for (const ValueId output : outputs) b.output(output);
  return b.finish();
}

TEST_P(Execution, MatchesWhenALinearLayerTakesInItsNorm) {
  constexpr double kTolerance = 8e-3;  // The sum, its norm and the product are each rounded.
  for (const int64_t width : {200, 2688, 7168}) {
    const auto weights = std::make_shared<TestWeights>();
    const Graph graph = norm_then_linear(*weights, width);
    load(graph, weights);
    for (const int64_t tokens : {1, 3, 9}) {
      const auto term = [&](int seed) {
        return random_tensor({tokens, width}, seed).to(DType::bf16);
      };
      const std::vector inputs{term(0), term(1), term(2), random_tensor({tokens, 1}, 3)};
      const std::vector<Tensor> expected = Interpreter(graph, weights).run({tokens}, inputs);
      const std::vector<Tensor> found = run({tokens}, inputs);
      for (size_t i = 0; i < expected.size(); ++i) {
        EXPECT_LT(relative_error(found[i], expected[i]), kTolerance) << width << " " << tokens;
      }
    }
  }
}

TEST(Absorption, TakesInANormOfFewRowsUnlessItsKernelWasAskedFor) {
  TestWeights weights;
  const Graph graph = norm_then_linear(weights, 2688);
  const auto norm_kernel = [&](int64_t tokens, const char* forced) {
    const CompiledGraph compiled(graph, cuda::describe_target("h100"), cuda::kernels(),
                                 {.filter = {.forced = forced}});
    return compiled.schedule({tokens}).choices[0].kernel->name;
  };
  EXPECT_EQ(norm_kernel(1, ""), "cuda.linear.stream");
  EXPECT_EQ(norm_kernel(9, ""), "cuda.rms_norm");
  EXPECT_EQ(norm_kernel(1, "cuda.rms_norm"), "cuda.rms_norm");
}

TEST_P(Execution, AllocatesNothingAfterReserving) {
  load(model.graph, model.weights);
  const Arrays arrays = upload({3}, TestDecoder::inputs(0, 3));
  executor->reserve({3});
  executor->reserve({60});
  const int allocations = backend->allocations;
  executor->run({3}, arrays.addresses, stream.get());
  download(arrays);
  EXPECT_EQ(backend->allocations, allocations);
}

TEST_P(Execution, KeepsARecordingValidWhateverComesAfterIt) {
  load(model.graph, model.weights);
  const Tensor expected = logits(0, 2);
  const Arrays arrays = upload({2}, TestDecoder::inputs(0, 2));
  const std::unique_ptr<Recording> recording = executor->record({2}, arrays.addresses);
  for (int64_t tokens = 200; tokens > 2; --tokens) executor->kernels({tokens});
  logits(7, 2);
  executor.reset();
  recording->replay(stream.get());
  EXPECT_EQ(relative_error(download(arrays)[0], expected), 0);
}

TEST_P(Execution, ReportsAndTimesItsKernels) {
  load(model.graph, model.weights);
  const Arrays arrays = upload({4}, TestDecoder::inputs(0, 4));
  std::vector<std::string> observed;
  const std::vector<KernelRun> runs =
      executor->profile({4}, arrays.addresses, stream.get(), [&](size_t node, const LaunchArgs&) {
        observed.push_back(executor->graph().nodes[node].op);
      });
  ASSERT_EQ(runs.size(), 17);
  for (size_t i = 0; i < runs.size(); ++i) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "." + observed.at(i), runs[i].kernel);
    EXPECT_GT(runs[i].seconds, 0);
  }
  EXPECT_EQ(relative_error(download(arrays)[0], logits(0, 4)), 0);
}

TEST_P(Execution, TakesEmptyArraysAsNullPointers) {
  load(model.graph, model.weights);
  EXPECT_EQ(logits(0, 0).shape, (Shape{0, TestDecoder::kVocabulary}));
  EXPECT_TRUE(executor->kernels({0}).empty());
}

TEST_P(Execution, RunsRankFiveWithTwoSizesAtAnyAlignment) {
  const auto weights = std::make_shared<TestWeights>();
  GraphBuilder b;
  const Dim frames = b.symbol("frames");
  const Dim patches = b.symbol("patches");
  const ValueId x = b.input("x", DType::f16, {frames, patches, {3}, {2}, {16}});
  const ValueId flat = b.reshape(b.quantize(x, {.amax = 4}), {frames, patches, {-1}});
  const ValueId y = b.linear(flat, {b.weight(weights->add_matrix("w", 50, 96, Format::nvfp4))});
  // Outputs that have no kernel of their own: a view of another, and an input.
  for (const ValueId output : {y, b.reshape(y, {{-1}}), flat, flat, x}) b.output(output);
  const Graph graph = b.finish();
  load(graph, weights);
  for (const Sizes& sizes : {Sizes{1, 1}, {2, 7}, {3, 1}}) {
    const std::vector inputs{random_tensor({sizes[0], sizes[1], 3, 2, 16}, 1).to(DType::f16)};
    const std::vector<Tensor> expected = Interpreter(graph, weights).run(sizes, inputs);
    for (const int64_t misalignment : {0, 2}) {
      const std::vector<Tensor> outputs = run(sizes, inputs, misalignment);
      for (size_t i = 0; i < outputs.size(); ++i) {
        EXPECT_EQ(outputs[i].dtype, DType::f16);
        EXPECT_LT(relative_error(outputs[i], expected[i]), 5e-3) << i;
      }
    }
  }
}

TEST_P(Execution, RefusesACallThatCannotRun) {
  load(model.graph, model.weights);
  Arrays arrays = upload({2}, TestDecoder::inputs(0, 2));
  const auto call = [&] { executor->run({2}, arrays.addresses, stream.get()); };
  EXPECT_REFUSED(executor->allocate_state({.paged = int64_t{1} << 32}), "caches", "GB");
  EXPECT_REFUSED(call(), "state has not been allocated");
  executor->allocate_state({.paged = 1});
  arrays.addresses.outputs[0] = nullptr;
  EXPECT_REFUSED(call(), "logits", "null");
  arrays.addresses.inputs.pop_back();
  arrays.addresses.outputs[0] = arrays.memory.back().get();
  EXPECT_REFUSED(call(), "expected 5 inputs, found 4");
}

INSTANTIATE_TEST_SUITE_P(, Execution, testing::Values(DeviceKind::cpu, DeviceKind::cuda),
                         [](const auto& info) { return std::string(to_string(info.param)); });

}  // namespace
}  // namespace nybble::test
