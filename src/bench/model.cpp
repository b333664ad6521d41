#include "bench/model.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <numeric>
#include <random>
#include <set>

#include "bench/statistics.h"
#include "nybble/error.h"

namespace nybble::bench {
namespace {

constexpr int64_t kMaxSetting = 1 << 24;
constexpr int64_t kWarmUpSteps = 3;
constexpr int64_t kCpuWarmUpContext = 512;  // Touches the memory of a whole step.

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int64_t peak_resident_bytes() {
  // getrusage comes second because its figure may be inherited from the parent process.
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("VmHWM:")) return 1024 * std::stoll(line.substr(6));
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return 1024 * usage.ru_maxrss;
}

struct Times {
  double prefill_seconds = 0;  // Until every request has its first token.
  std::vector<double> step_seconds;
};

Times time_batch(LLM& llm, const ModelSettings& settings, uint32_t seed) {
  std::mt19937 generator(seed);
  std::vector<TokenIds> prompts(settings.batch, TokenIds(settings.context));
  for (TokenIds& prompt : prompts) {
    std::ranges::generate(prompt, [&] { return generator() % llm.info().vocabulary; });
  }

  const auto step = [&] {
    settings.between_steps();
    std::vector<NewToken> tokens = llm.step();
    for (const NewToken& token : tokens) {
      if (token.finish == FinishReason::none) continue;
      throw Error("a request ended before the benchmark did, for the reason '" +
                  std::string(to_string(token.finish)) + "'");
    }
    return tokens;
  };

  Times times;
  const double start = now_seconds();
  std::set<RequestId> requests;
  for (const TokenIds& prompt : prompts) {
    requests.insert(llm.submit(prompt, {.temperature = settings.temperature,
                                        .seed = generator(),
                                        .max_tokens = llm.info().max_context - settings.context,
                                        .ignore_eos = true}));
  }
  for (std::set<RequestId> waiting = requests; !waiting.empty();) {
    for (const NewToken& token : step()) waiting.erase(token.request);
  }
  double last = now_seconds();
  times.prefill_seconds = last - start;

  for (int64_t i = 0; i < settings.steps; ++i) {
    for (int64_t tokens = 0; tokens < settings.batch;) tokens += std::ssize(step());
    const double now = now_seconds();
    times.step_seconds.push_back(now - last);
    last = now;
  }
  for (const RequestId request : requests) llm.cancel(request);
  return times;
}

void fit_limits(const ModelSettings& settings, ModelOptions& options) {
  const auto [least, most] = std::minmax({settings.context, settings.batch, settings.steps});
  if (least < 1 || most > kMaxSetting) {
    throw Error("context, batch and steps: expected 1 to " + std::to_string(kMaxSetting) +
                ", found " + to_string(Shape{settings.context, settings.batch, settings.steps}));
  }
  // The first requests already decode while the last are read, in chunks of at least this size.
  constexpr int64_t kSmallestChunk = 128;
  constexpr int64_t kLargestPage = 256;
  const int64_t head_start = (settings.batch - 1) * (settings.context / kSmallestChunk + 1);
  options.max_context = settings.context + head_start + std::max(settings.steps, kWarmUpSteps) + 2;
  options.max_sequences = settings.batch;
  options.kv_cache_tokens = settings.batch * (options.max_context + kLargestPage);
}

double mean_experts_used(const std::vector<OpTime>& profile) {
  double sum = 0;
  int layers = 0;
  for (const OpTime& op : profile) {
    sum += static_cast<double>(op.experts_used);
    layers += op.experts_used > 0 ? 1 : 0;
  }
  return sum / std::max(layers, 1);
}

}  // namespace

ModelResult run_model(const std::string& folder, ModelOptions options,
                      const ModelSettings& settings) {
  fit_limits(settings, options);
  ModelResult result;
  const double load_start = now_seconds();
  LLM llm(folder, options);
  result.load_seconds = now_seconds() - load_start;
  result.peak_resident_bytes = peak_resident_bytes();
  const ModelInfo& info = result.info = llm.info();
  const ModelReport report = llm.explain(settings.batch);
  result.activations = report.step.activations;
  result.weight_bytes = report.step.weight_bytes;

  // A GPU loads each kernel on its first launch, so its warm-up must use the same ones.
  ModelSettings warm_up = settings;
  warm_up.steps = kWarmUpSteps;
  if (info.device.kind == DeviceKind::cpu) {
    warm_up.context = std::min(settings.context, kCpuWarmUpContext);
  }
  time_batch(llm, warm_up, 0);
  const Times times = time_batch(llm, settings, 1);
  result.read_bytes_per_second =
      Context(options.device, options.threads).measure_read_bytes_per_second();

  const auto batch = static_cast<double>(settings.batch);
  const auto context = static_cast<double>(settings.context);
  const auto steps = static_cast<double>(settings.steps);
  result.prefill_tokens_per_second = batch * context / times.prefill_seconds;
  result.step_microseconds =
      1e6 * std::reduce(times.step_seconds.begin(), times.step_seconds.end()) / steps;
  result.median_step_microseconds = 1e6 * median(times.step_seconds);

  const auto top_k = static_cast<double>(info.experts_per_token);
  if (settings.profile) result.profile = llm.profile_decode(settings.batch, settings.context);
  if (info.experts > 0) {
    const auto experts = static_cast<double>(info.experts);
    result.experts_touched_if_uniform = experts * (1 - std::pow(1 - top_k / experts, batch));
    if (settings.batch == 1) {
      result.experts_touched = top_k;
    } else {
      result.experts_touched = mean_experts_used(
          settings.profile ? result.profile : llm.profile_decode(settings.batch, settings.context));
    }
  }
  result.step_bytes =
      static_cast<double>(report.weight_bytes_per_token) +
      (result.experts_touched - top_k) * static_cast<double>(report.bytes_per_expert) +
      2 * batch * static_cast<double>(report.state_bytes_per_sequence) +
      batch * (context + steps / 2) * static_cast<double>(report.kv_bytes_per_token);
  result.floor_microseconds = 1e6 * result.step_bytes / result.read_bytes_per_second;
  return result;
}

}  // namespace nybble::bench
