#include "bench/layer.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "bench/inputs.h"
#include "bench/reference.h"
#include "bench/statistics.h"
#include "nybble/error.h"

namespace nybble::bench {
namespace {

// Large batches run only the first half of the layers; the rest are given no tokens. One program,
// and so one set of packed weights, thus serves every batch.
constexpr int kLayers = 32;
constexpr int kLargeBatchLayers = 16;
constexpr int64_t kLargestSmallBatch = 128;

constexpr int kProbes = 3;
constexpr int64_t kMaxTokens = 1 << 17;
constexpr double kSecondsPerTiming = 0.1;

// Where the probes sit in a batch: the first, last and middle rows, as far as those differ.
std::vector<int64_t> probe_rows(int64_t tokens) {
  std::vector<int64_t> rows{0, tokens - 1, tokens / 2};
  rows.resize(std::min<int64_t>(tokens, kProbes));
  return rows;
}

// What checkpoints with weights in this format commonly declare, with scales taken from each row.
Rounding usual_rounding(Format weights) {
  if (weights == Format::bf16 || weights == Format::fp16) return {};
  if (weights == Format::mxfp4) return {Format::mxfp8};
  return {weights == Format::int4 ? Format::int8 : weights};
}

MoeParameters random_weights(const LayerShape& shape, Format format, uint64_t seed) {
  const auto random = [&](bool wanted, Format stored, Shape sizes) {
    if (shape.routed()) sizes.insert(sizes.begin(), shape.experts);
    return wanted ? Parameter::random(stored, sizes, ++seed) : Parameter();
  };
  return {.up = random(true, format, {shape.intermediate, shape.hidden}),
          .down = random(shape.routed(), format, {shape.hidden, shape.intermediate}),
          .gate = random(shape.gated, format, {shape.intermediate, shape.hidden}),
          .up_bias = random(shape.biases, Format::bf16, {shape.intermediate}),
          .down_bias = random(shape.biases && shape.routed(), Format::bf16, {shape.hidden}),
          .gate_bias = random(shape.biases && shape.gated, Format::bf16, {shape.intermediate}),
          .activation = shape.activation,
          .top_k = shape.top_k};
}

// A linear layer counts as one expert, here and below.
int64_t expert_count(const LayerShape& shape) { return shape.routed() ? shape.experts : 1; }

int64_t bytes_per_expert(const LayerShape& shape, const MoeParameters& weights) {
  return weights.up.matrix_bytes() + weights.down.matrix_bytes() + weights.gate.matrix_bytes() +
         (weights.up_bias.matrix_bytes() + weights.down_bias.matrix_bytes() +
          weights.gate_bias.matrix_bytes()) /
             expert_count(shape);
}

int64_t total_bytes(const LayerShape& shape, const std::vector<MoeParameters>& copies) {
  return std::ssize(copies) * expert_count(shape) * bytes_per_expert(shape, copies[0]);
}

double flops_per_token(const LayerShape& shape) {
  const int products = (shape.gated ? 2 : 1) + (shape.routed() ? 1 : 0);
  return 2.0 * products * std::max(shape.top_k, 1) *
         static_cast<double>(shape.hidden * shape.intermediate);
}

int64_t wanted_bytes(DeviceKind device) {
  return device == DeviceKind::cuda ? 3'000'000'000 : 1'000'000'000;
}

// A run reads all of a linear layer's copies, but only a few of the experts.
int64_t bytes_beyond_cache(const LayerShape& shape, DeviceKind device) {
  return device == DeviceKind::cuda && !shape.routed() ? 250'000'000 : wanted_bytes(device);
}

std::vector<MoeParameters> weight_copies(const LayerShape& shape, Format format,
                                         DeviceKind device) {
  if (std::min({shape.hidden, shape.intermediate, expert_count(shape)}) < 1) {
    throw Error("shape: expected positive sizes, found " +
                to_string(Shape{shape.hidden, shape.intermediate}));
  }
  const int most = shape.routed() ? kLargeBatchLayers : kLayers;
  std::vector<MoeParameters> copies;
  do {
    copies.push_back(random_weights(shape, format, 16 * copies.size()));
  } while (total_bytes(shape, copies) < wanted_bytes(device) && std::ssize(copies) < most);
  return copies;
}

// The inputs are, for each half of the layers, x and then any logits of each layer.
Program build_program(const LayerShape& shape, const std::vector<MoeParameters>& copies,
                      DType dtype, const ProgramOptions& options) {
  const Rounding rounding = options.activations == ActivationMode::checkpoint
                                ? usual_rounding(copies[0].up.format())
                                : Rounding{};
  ProgramBuilder builder;
  for (int first = 0; first < kLayers; first += kLargeBatchLayers) {
    const Size tokens = builder.symbol("tokens" + std::to_string(first));
    const Expr x = builder.input("x" + std::to_string(first), dtype, {tokens, shape.hidden});
    for (int layer = first; layer < first + kLargeBatchLayers; ++layer) {
      MoeParameters weights = copies[layer % copies.size()];
      weights.round_input = weights.round_inner = rounding;
      if (shape.routed()) {
        const Expr logits =
            builder.input("logits" + std::to_string(layer), DType::f32, {tokens, shape.experts});
        builder.output(builder.moe(x, logits, weights));
      } else {
        builder.output(builder.linear(x, {weights.up, weights.up_bias, weights.gate,
                                          weights.gate_bias, weights.activation, rounding}));
      }
    }
  }
  return builder.compile(options);
}

// Adds one layer's part to the means over the layers.
void count_choices(const Tensor& logits, int top_k, LayerResult& result) {
  std::vector<bool> touched(logits.shape[1]);
  double hot = 0;
  for (int64_t row = 0; row < logits.shape[0]; ++row) {
    for (const int expert : chosen_experts(row_of(logits, row), top_k)) {
      touched[expert] = true;
      hot += expert % kHotExpertStride == 0 ? 1 : 0;
    }
  }
  result.experts_touched +=
      static_cast<double>(std::count(touched.begin(), touched.end(), true)) / result.layers;
  result.hot_share += hot / static_cast<double>(logits.shape[0] * top_k * result.layers);
}

void describe_kernel(const ProgramReport& report, const LayerShape& shape, LayerResult& result) {
  const auto op = std::ranges::find(report.ops, shape.routed() ? "moe" : "linear", &OpReport::op);
  // A kernel keeps 16 bits for weights that its 8-bit products cannot take, and its plan says so.
  result.activations = report.activations == "checkpoint" ? report.activations : "full";
  for (const std::string type : {"fp8", "int8"}) {
    if (op->plan.find(type + " activations") != std::string::npos) result.activations = type;
  }
  result.kernel = op->kernel;
  result.plan = op->plan;
}

}  // namespace

LayerBench::LayerBench(const LayerShape& shape, Format format, const std::string& device,
                       const ProgramOptions& options)
    : shape_(shape),
      device_(device),
      context_(device, options.threads, options.kernels.target),
      dtype_(context_.info().kind == DeviceKind::cuda ? DType::bf16 : DType::f32),
      copies_(weight_copies(shape, format, context_.info().kind)),
      program_(build_program(shape, copies_, dtype_, options)) {
  // The library would refuse too, but only after the reference below had been tried.
  if (const int64_t bytes = total_bytes(shape, copies_); bytes > context_.free_bytes()) {
    throw Error("the weights take " + std::to_string(bytes / 1'000'000) + " MB, but " +
                std::to_string(context_.free_bytes() / 1'000'000) + " MB are free");
  }
  for (uint32_t i = 0; i < kProbes; ++i) {
    Probe probe{.x = random_floats(1, shape.hidden, 1000 + i).to(dtype_).to(DType::f32),
                .logits = random_floats(1, shape.experts, 2000 + i)};
    probe.expected = reference_output(copies_[0], row_of(probe.x, 0), row_of(probe.logits, 0));
    probes_.push_back(std::move(probe));
  }
}

LayerResult LayerBench::run(int64_t tokens, bool skewed, double read_bytes_per_second) const {
  if (tokens < 1 || tokens > kMaxTokens) {
    throw Error("tokens: expected 1 to " + std::to_string(kMaxTokens) + ", found " +
                std::to_string(tokens));
  }
  const DeviceInfo device = context_.info();
  LayerResult result{.layers = tokens > kLargestSmallBatch ? kLargeBatchLayers : kLayers,
                     .weight_copies = static_cast<int>(copies_.size()),
                     .weight_bytes = total_bytes(shape_, copies_)};
  result.may_fit_cache = result.weight_bytes < bytes_beyond_cache(shape_, device.kind);

  const std::vector<Tensor> inputs = make_inputs(tokens, skewed, result);
  std::vector<Shape> shapes(inputs.size());
  std::ranges::transform(inputs, shapes.begin(), &Tensor::shape);
  describe_kernel(program_.explain(shapes, device_), shape_, result);

  result.bytes = (shape_.routed() ? result.experts_touched : 1) *
                 static_cast<double>(bytes_per_expert(shape_, copies_[0]));
  const double read_seconds = result.bytes / read_bytes_per_second;
  const bool eight_bits = result.activations == "fp8" || result.activations == "int8";
  const double compute_seconds = static_cast<double>(tokens) * flops_per_token(shape_) /
                                 (device.flops_per_second * (eight_bits ? 2 : 1));
  // A GPU's nominal rate is its peak. A CPU's is only a guess, and so bounds nothing.
  result.compute_bound = device.kind == DeviceKind::cuda && compute_seconds > read_seconds;
  result.floor_microseconds = 1e6 * (result.compute_bound ? compute_seconds : read_seconds);

  const double layer_seconds = std::max(read_seconds, compute_seconds);
  result.replays =
      static_cast<int>(std::clamp(kSecondsPerTiming / (layer_seconds * result.layers), 3.0, 21.0));
  const Timing timing = program_.time(inputs, result.replays);
  result.microseconds = 1e6 * median(timing.seconds) / result.layers;
  result.relative_error = relative_error(to_host(timing.outputs[0]).to(DType::f32));
  return result;
}

std::vector<Tensor> LayerBench::make_inputs(int64_t tokens, bool skewed,
                                            LayerResult& result) const {
  const auto plant_probes = [&](const Tensor& batch, Tensor Probe::* part) {
    const std::vector<int64_t> rows = probe_rows(tokens);
    for (size_t i = 0; i < rows.size(); ++i) {
      std::ranges::copy(row_of(probes_[i].*part, 0), row_of(batch, rows[i]).begin());
    }
  };
  std::vector<Tensor> inputs;
  for (int layer = 0; layer < kLayers; ++layer) {
    const int64_t rows = layer < result.layers ? tokens : 0;
    if (layer % kLargeBatchLayers == 0) {
      const Tensor x = random_floats(rows, shape_.hidden, kLayers + layer);
      if (layer == 0) plant_probes(x, &Probe::x);
      inputs.push_back(context_.upload(x.to(dtype_)));
    }
    if (!shape_.routed()) continue;
    const Tensor logits = router_logits(rows, shape_.experts, shape_.top_k, skewed, layer);
    if (layer == 0) plant_probes(logits, &Probe::logits);
    if (rows > 0) count_choices(logits, shape_.top_k, result);
    inputs.push_back(context_.upload(logits));
  }
  return inputs;
}

double LayerBench::relative_error(const Tensor& output) const {
  double error = 0;
  double norm = 0;
  const std::vector<int64_t> rows = probe_rows(output.shape[0]);
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::span<const float> found = row_of(output, rows[i]);
    for (size_t column = 0; column < found.size(); ++column) {
      const double expected = probes_[i].expected[column];
      error += std::pow(found[column] - expected, 2);
      norm += expected * expected;
    }
  }
  return std::sqrt(error / norm);
}

}  // namespace nybble::bench
