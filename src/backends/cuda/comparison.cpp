// The native FP4 kernels against the portable ones, on the same weights and inputs.

#include <cmath>
#include <random>

#include "backends/cuda/cuda.h"
#include "backends/cuda/matmul/plan.h"
#include "backends/cuda/proof.h"
#include "backends/cuda/targets.h"
#include "core/error.h"
#include "formats/random_source.h"
#include "graph/builder.h"
#include "runtime/executor.h"

namespace nybble::cuda {
namespace {

// None of the sizes fills its tiles.
constexpr int64_t kHidden = 1120;
constexpr int64_t kWidth = 352;
constexpr int64_t kExperts = 6;
// For each row. The two paths round a few times to bf16, while a misplaced bit is an error near 1.
constexpr double kTolerance = 3e-2;

// Rounding magnifies any difference before it, so each layer rounds in one place.
enum class Layer : uint8_t { linear, first_product, second_product };

Graph build(Layer layer, const QuantizeOp& rounding, const WeightSource& source) {
  GraphBuilder b;
  const auto weight = [&](const char* name, int64_t rows, int64_t columns) {
    const int64_t matrices = layer == Layer::linear ? 1 : kExperts;
    return b.weight(whole_weight(source, {name, matrices, rows, columns}));
  };
  ValueId x = b.input("x", DType::bf16, {b.symbol("tokens"), {kHidden}});
  const ValueId logits = b.input("logits", DType::f32, {b.symbol("tokens"), {kExperts}});
  if (layer != Layer::second_product) x = b.quantize(x, rounding);
  const WeightId up = weight("up", kWidth, kHidden);
  const WeightId gate = weight("gate", kWidth, kHidden);
  if (layer == Layer::linear) {
    b.output(b.linear(x, {up, gate}, {Activation::silu}));
  } else {
    const Format inner = layer == Layer::second_product ? rounding.format : Format::fp32;
    b.output(b.moe(x, logits, {.up = up, .gate = gate, .down = weight("down", kHidden, kWidth)},
                   {.top_k = 2, .inner_format = inner, .inner_amax = rounding.amax}));
  }
  return b.finish();
}

Tensor run(Executor& executor, Backend& backend, int64_t tokens) {
  std::mt19937 random(tokens);
  const auto upload = [&](DType dtype, int64_t columns) {
    const Tensor floats = Tensor::empty(DType::f32, {tokens, columns});
    for (float& value : std::span(floats.as<float>(), floats.count())) {
      value = std::normal_distribution<float>()(random);
    }
    const Tensor values = floats.to(dtype);
    Memory memory = backend.allocate(values.bytes());
    backend.copy(memory.get(), values.data, values.bytes(), nullptr);
    backend.synchronize(nullptr);
    return memory;
  };
  const Memory x = upload(DType::bf16, kHidden);
  const Memory logits = upload(DType::f32, kExperts);
  const Graph& graph = executor.graph();
  const Tensor y = Tensor::empty(
      DType::bf16, evaluate(graph.values[graph.outputs[0]].type.shape, Sizes{tokens}));
  const Memory output = backend.allocate(y.bytes());
  backend.fill(output.get(), 0xFF, y.bytes(), nullptr);
  executor.run({tokens}, {{x.get(), logits.get()}, {output.get()}}, nullptr);
  backend.copy(y.data, output.get(), y.bytes(), nullptr);
  backend.synchronize(nullptr);
  return y.to(DType::f32);
}

double worst_row_error(const Tensor& found, const Tensor& expected) {
  double worst = 0;
  for (int64_t first = 0; first < found.count(); first += found.shape[1]) {
    double error = 0;
    double size = 0;
    for (int64_t i = first; i < first + found.shape[1]; ++i) {
      error += std::pow(found.as<float>()[i] - expected.as<float>()[i], 2);
      size += std::pow(expected.as<float>()[i], 2);
    }
    if (std::isnan(error / size)) return NAN;
    worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

void compare(const std::shared_ptr<Backend>& backend, const char* kernel, Layer layer,
             Format weights, const QuantizeOp& rounding) {
  const auto source = std::make_shared<RandomSource>(
      [=](const MatrixRef& /*matrix*/) { return RandomSource::Storage{weights}; });
  const auto load = [&](const char* forced) {
    return Executor(
        {build(layer, rounding, *source), backend->device(), kernels(), {.filter = {forced}}},
        backend, source);
  };
  Executor native = load(kernel);
  Executor portable = load(layer == Layer::linear ? kLinearPortable : kMoePortable);
  for (const int64_t tokens : {5, 230, 700}) {
    const Tensor expected = run(portable, *backend, tokens);
    const double error = worst_row_error(run(native, *backend, tokens), expected);
    require(error <= kTolerance, "{} is off by {:.2g} for {} at {} tokens", kernel, error,
            to_string(weights), tokens);
  }
}

}  // namespace

void compare_with_portable(const std::shared_ptr<Backend>& backend) {
  for (const auto& [weights, rounding] : {std::pair{Format::nvfp4, QuantizeOp{Format::nvfp4, 5}},
                                          std::pair{Format::mxfp4, QuantizeOp{Format::mxfp8}}}) {
    if (has_tensor_memory(backend->device().architecture)) {
      compare(backend, kLinearLibrary, Layer::linear, weights, rounding);
      continue;
    }
    compare(backend, kLinearScaled, Layer::linear, weights, rounding);
    compare(backend, kMoeScaled, Layer::first_product, weights, rounding);
    compare(backend, kMoeScaled, Layer::second_product, weights, rounding);
  }
}

}  // namespace nybble::cuda
