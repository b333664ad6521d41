#include "bench/moe.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include "bench/moe_reference.h"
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

// Uniform, with a variance of 1.
Tensor random_floats(int64_t rows, int64_t columns, uint32_t seed) {
  Tensor x = Tensor::empty(DType::f32, {rows, columns});
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> uniform(-1.732F, 1.732F);
  std::generate_n(x.as<float>(), x.count(), [&] { return uniform(generator); });
  return x;
}

std::span<float> row_of(const Tensor& x, int64_t row) {
  return {x.as<float>() + row * x.shape[1], static_cast<size_t>(x.shape[1])};
}

// Where the probes sit in a batch: the first, last and middle rows, as far as those differ.
std::vector<int64_t> probe_rows(int64_t tokens) {
  std::vector<int64_t> rows{0, tokens - 1, tokens / 2};
  rows.resize(std::min<int64_t>(tokens, kProbes));
  return rows;
}

MoeParameters random_weights(const MoeShape& shape, Format format, uint64_t seed) {
  const auto matrices = [&](int64_t rows, int64_t columns) {
    return Parameter::random(format, {shape.experts, rows, columns}, ++seed);
  };
  const auto biases = [&](int64_t rows) {
    return shape.biases ? Parameter::random(Format::bf16, {shape.experts, rows}, ++seed)
                        : Parameter();
  };
  return {.up = matrices(shape.intermediate, shape.hidden),
          .down = matrices(shape.hidden, shape.intermediate),
          .gate = shape.gated ? matrices(shape.intermediate, shape.hidden) : Parameter(),
          .up_bias = biases(shape.intermediate),
          .down_bias = biases(shape.hidden),
          .gate_bias = shape.gated ? biases(shape.intermediate) : Parameter(),
          .activation = shape.activation,
          .top_k = shape.top_k};
}

int64_t bytes_per_expert(const MoeParameters& weights) {
  int64_t bytes = 0;
  for (const Parameter& matrices : {weights.up, weights.down, weights.gate}) {
    if (matrices) bytes += matrices.matrix_bytes();
  }
  for (const Parameter& biases : {weights.up_bias, weights.down_bias, weights.gate_bias}) {
    if (biases) bytes += biases.matrix_bytes() / biases.shape()[0];
  }
  return bytes;
}

int64_t total_bytes(const std::vector<MoeParameters>& copies) {
  return std::ssize(copies) * copies[0].up.shape()[0] * bytes_per_expert(copies[0]);
}

int64_t bytes_beyond_cache(DeviceKind device) {
  return device == DeviceKind::cuda ? 3'000'000'000 : 1'000'000'000;
}

std::vector<MoeParameters> weight_copies(const MoeShape& shape, Format format, DeviceKind device) {
  if (std::min({shape.hidden, shape.intermediate, shape.experts}) < 1) {
    throw Error("shape: expected positive sizes, found " +
                to_string(Shape{shape.hidden, shape.intermediate, shape.experts}));
  }
  std::vector<MoeParameters> copies;
  do {
    copies.push_back(random_weights(shape, format, 16 * copies.size()));
  } while (total_bytes(copies) < bytes_beyond_cache(device) && copies.size() < kLargeBatchLayers);
  return copies;
}

// The inputs are, for each half of the layers, x and then the logits of each layer.
Program build_program(const MoeShape& shape, const std::vector<MoeParameters>& copies, DType dtype,
                      const ProgramOptions& options) {
  ProgramBuilder builder;
  for (int first = 0; first < kLayers; first += kLargeBatchLayers) {
    const Size tokens = builder.symbol("tokens" + std::to_string(first));
    const Expr x = builder.input("x" + std::to_string(first), dtype, {tokens, shape.hidden});
    for (int layer = first; layer < first + kLargeBatchLayers; ++layer) {
      const Expr logits =
          builder.input("logits" + std::to_string(layer), DType::f32, {tokens, shape.experts});
      builder.output(builder.moe(x, logits, copies[layer % copies.size()]));
    }
  }
  return builder.compile(options);
}

int64_t distinct_experts(const Tensor& logits, int top_k) {
  std::vector<bool> touched(logits.shape[1]);
  for (int64_t row = 0; row < logits.shape[0]; ++row) {
    for (const int expert : chosen_experts(row_of(logits, row), top_k)) touched[expert] = true;
  }
  return std::count(touched.begin(), touched.end(), true);
}

void describe_kernel(const ProgramReport& report, MoeResult& result) {
  const auto op = std::ranges::find(report.ops, "moe", &OpReport::op);
  result.activations = report.activations;
  result.kernel = op->kernel;
  result.plan = op->plan;
}

}  // namespace

MoeBench::MoeBench(const MoeShape& shape, Format format, const std::string& device,
                   const ProgramOptions& options)
    : shape_(shape),
      device_(device),
      context_(device, options.threads),
      dtype_(context_.info().kind == DeviceKind::cuda ? DType::bf16 : DType::f32),
      copies_(weight_copies(shape, format, context_.info().kind)),
      program_(build_program(shape, copies_, dtype_, options)) {
  // The library would refuse too, but only after the reference below had been tried.
  if (const int64_t bytes = total_bytes(copies_); bytes > context_.free_bytes()) {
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

MoeResult MoeBench::run(int64_t tokens, double read_bytes_per_second) const {
  if (tokens < 1 || tokens > kMaxTokens) {
    throw Error("tokens: expected 1 to " + std::to_string(kMaxTokens) + ", found " +
                std::to_string(tokens));
  }
  MoeResult result{.layers = tokens > kLargestSmallBatch ? kLargeBatchLayers : kLayers,
                   .weight_copies = static_cast<int>(copies_.size()),
                   .weight_bytes = total_bytes(copies_)};
  result.may_fit_cache = result.weight_bytes < bytes_beyond_cache(context_.info().kind);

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
    const Tensor logits = random_floats(rows, shape_.experts, layer);
    if (layer == 0) plant_probes(logits, &Probe::logits);
    result.experts_touched += static_cast<double>(distinct_experts(logits, shape_.top_k));
    inputs.push_back(context_.upload(logits));
  }
  result.experts_touched /= result.layers;

  result.bytes = result.experts_touched * static_cast<double>(bytes_per_expert(copies_[0]));
  const double flops = (shape_.gated ? 6.0 : 4.0) * static_cast<double>(tokens * shape_.top_k) *
                       static_cast<double>(shape_.hidden * shape_.intermediate);
  const double read_seconds = result.bytes / read_bytes_per_second;
  // A GPU's nominal rate is its peak. A CPU's is only a guess, and so bounds nothing.
  const DeviceInfo device = context_.info();
  const double compute_seconds =
      device.kind == DeviceKind::cuda ? flops / device.flops_per_second : 0;
  result.floor_microseconds = 1e6 * std::max(read_seconds, compute_seconds);
  result.compute_bound = compute_seconds > read_seconds;

  const double layer_seconds = std::max(read_seconds, flops / device.flops_per_second);
  result.replays =
      static_cast<int>(std::clamp(kSecondsPerTiming / (layer_seconds * result.layers), 3.0, 21.0));
  const Timing timing = program_.time(inputs, result.replays);
  result.microseconds = 1e6 * median(timing.seconds) / result.layers;
  result.relative_error = relative_error(to_host(timing.outputs[0]).to(DType::f32));

  std::vector<Shape> shapes(inputs.size());
  std::ranges::transform(inputs, shapes.begin(), &Tensor::shape);
  describe_kernel(program_.explain(shapes, device_), result);
  return result;
}

double MoeBench::relative_error(const Tensor& output) const {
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
