#include "bench/attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "api/devices.h"
#include "bench/inputs.h"
#include "bench/statistics.h"
#include "core/error.h"
#include "graph/builder.h"
#include "graph/ops/dense_attention.h"
#include "runtime/executor.h"
#include "runtime/timing.h"

namespace nybble::bench {
namespace {

constexpr int64_t kMostTokens = 1 << 22;
constexpr int32_t kMostHeads = 1024;
constexpr int32_t kLargestHead = 1024;
constexpr int64_t kDistinctValues = 1'000'003;  // A prime, so that no two rows are alike.
constexpr int64_t kFillTokens = 2048;
constexpr int kMostLayers = 16;
constexpr int64_t kBytesBeyondCache = 500'000'000;
constexpr double kSecondsPerTiming = 0.05;

AttentionOp op_of(const AttentionCase& test) {
  return {.heads = test.heads,
          .kv_heads = test.kv_heads,
          .head_size = test.head_size,
          .scale = 1 / std::sqrt(static_cast<float>(test.head_size)),
          .fp8_cache = test.fp8_cache};
}

int64_t qkv_columns(const AttentionCase& test) {
  return int64_t{test.heads + 2 * test.kv_heads} * test.head_size;
}

void check(const AttentionCase& test) {
  require(std::min({test.heads, test.kv_heads, test.head_size}) >= 1 &&
              std::max(test.heads, test.kv_heads) <= kMostHeads && test.head_size <= kLargestHead,
          "shape: expected 1 to {} heads of 1 to {} values, found {} over {} of {}", kMostHeads,
          kLargestHead, test.heads, test.kv_heads, test.head_size);
  require(std::min(test.sequences, test.tokens) >= 1 &&
              int64_t{test.sequences} * test.tokens <= kMostTokens,
          "tokens: expected 1 to {} in all, found {} sequences of {}", kMostTokens, test.sequences,
          test.tokens);
}

Graph build_encoder(const AttentionCase& test, DType dtype, int layers) {
  GraphBuilder b;
  const ValueId qkv = b.input("qkv", dtype, {{test.sequences}, {test.tokens}, {qkv_columns(test)}});
  const DenseAttentionOp op{.heads = test.heads,
                            .kv_heads = test.kv_heads,
                            .head_size = test.head_size,
                            .key_column = test.heads * test.head_size,
                            .value_column = (test.heads + test.kv_heads) * test.head_size,
                            .scale = op_of(test).scale};
  for (int layer = 0; layer < layers; ++layer) b.output(b.node(op, {qkv, qkv, qkv}).front());
  return b.finish();
}

Graph build_decoder(const AttentionCase& test, DType dtype, int layers) {
  GraphBuilder b;
  const Dim rows = b.symbol("rows");
  const Dim sequences = b.symbol("sequences");
  const ValueId qkv = b.input("qkv", dtype, {rows, {qkv_columns(test)}});
  const RaggedBatch batch{
      .positions = b.input("positions", DType::i32, {rows}),
      .row_sequences = b.input("row_sequences", DType::i32, {rows}),
      .spans = b.input("spans", DType::i32, {sequences, {2}}),
      .page_table = b.input("page_table", DType::i32, {sequences, b.symbol("pages")})};
  for (int layer = 0; layer < layers; ++layer) b.output(b.attention(qkv, batch, op_of(test)));
  return b.finish();
}

Tensor random_rows(int64_t rows, int64_t columns, DType dtype) {
  const Tensor x = Tensor::empty(dtype, {rows, columns});
  const Tensor values = random_floats(1, std::min(kDistinctValues, x.count()), 0).to(dtype);
  for (int64_t done = 0; done < x.bytes(); done += values.bytes()) {
    std::memcpy(x.as<std::byte>() + done, values.data, std::min(values.bytes(), x.bytes() - done));
  }
  return x;
}

// The arrays of steps that give each sequence `rows` rows.
class Steps {
 public:
  Steps(const AttentionCase& test, const Context& context, DType dtype, int layers, int32_t rows)
      : context_(context),
        sequences_(test.sequences),
        pages_(ceil_div(int64_t{test.tokens}, kPageTokens)),
        rows_(rows),
        qkv_(context.upload(random_rows(sequences_ * rows, qkv_columns(test), dtype))) {
    for (int layer = 0; layer < layers; ++layer) {
      outputs_.push_back(context.empty(dtype, {sequences_, rows, test.heads, test.head_size}));
    }
  }

  Sizes sizes() const { return {sequences_ * rows_, sequences_, pages_}; }
  const Tensor& qkv() const { return qkv_; }
  const Tensor& output() const { return outputs_.front(); }

  // Valid until the next call.
  Addresses from_position(int32_t first) {
    std::vector<int32_t> positions;
    std::vector<int32_t> row_sequences;
    std::vector<int32_t> spans;
    for (int32_t sequence = 0; sequence < sequences_; ++sequence) {
      spans.insert(spans.end(), {sequence * rows_, rows_});
      row_sequences.insert(row_sequences.end(), rows_, sequence);
      for (int32_t row = 0; row < rows_; ++row) positions.push_back(first + row);
    }
    std::vector<int32_t> table(sequences_ * pages_);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, std::mt19937(0));

    Addresses addresses{.inputs = {qkv_.data}};
    batch_.clear();
    for (const auto* ints : {&positions, &row_sequences, &spans, &table}) {
      batch_.push_back(
          context_.upload(Tensor::borrow(DType::i32, {std::ssize(*ints)}, ints->data())));
      addresses.inputs.push_back(batch_.back().data);
    }
    for (const Tensor& output : outputs_) addresses.outputs.push_back(output.data);
    return addresses;
  }

 private:
  Context context_;
  int64_t sequences_;
  int64_t pages_;
  int32_t rows_;
  Tensor qkv_;
  std::vector<Tensor> batch_;
  std::vector<Tensor> outputs_;
};

// Gives every position of the caches a key and a value. The last step may overlap the one before.
void fill_caches(const AttentionCase& test, const Context& context, DType dtype, int layers,
                 Executor& executor) {
  const auto rows =
      static_cast<int32_t>(std::clamp<int64_t>(kFillTokens / test.sequences, 1, test.tokens));
  Steps steps(test, context, dtype, layers, rows);
  for (int32_t first = 0; first < test.tokens; first += rows) {
    executor.run(steps.sizes(), steps.from_position(std::min(first, test.tokens - rows)), nullptr);
    context.backend()->synchronize(nullptr);
  }
}

}  // namespace

AttentionResult run_attention(const AttentionCase& test, const Context& context,
                              const KernelOptions& kernels) {
  check(test);
  const std::shared_ptr<Backend>& backend = context.backend();
  const Device& device = backend->device();
  const DType dtype = device.kind == DeviceKind::cuda ? DType::bf16 : DType::f32;
  const bool decodes = test.phase == AttentionPhase::decode;
  const bool encodes = test.phase == AttentionPhase::encode;
  const int32_t rows = decodes ? 1 : test.tokens;
  const double seen = decodes || encodes ? test.tokens : (test.tokens + 1) / 2.0;

  AttentionResult result;
  result.flops = 4.0 * test.sequences * rows * seen * test.heads * test.head_size;
  result.bytes = 1.0 * test.sequences * test.tokens * op_of(test).page_bytes() / kPageTokens;
  const double seconds =
      std::max(result.bytes / device.bytes_per_second, result.flops / device.flops_per_second);
  result.layers = static_cast<int>(std::clamp<double>(
      std::ceil(decodes ? kBytesBeyondCache / result.bytes : 1e-3 / seconds), 1, kMostLayers));
  result.replays =
      static_cast<int>(std::clamp(kSecondsPerTiming / (seconds * result.layers), 3.0, 21.0));

  Executor executor({(encodes ? build_encoder : build_decoder)(test, dtype, result.layers),
                     device,
                     kernels_for(device.kind),
                     {.filter = kernels}},
                    backend, nullptr);
  executor.allocate_state({.paged = test.sequences * ceil_div(int64_t{test.tokens}, kPageTokens)});
  if (decodes) fill_caches(test, context, dtype, result.layers, executor);

  Steps steps(test, context, dtype, result.layers, rows);
  const Sizes sizes = encodes ? Sizes{} : steps.sizes();
  Addresses addresses = steps.from_position(test.tokens - rows);
  addresses.inputs.resize(executor.graph().inputs.size());
  const Schedule schedule = executor.compiled().schedule(sizes);
  result.kernel = schedule.choices.back().kernel->name;
  result.plan = schedule.choices.back().plan.summary;
  const auto recording = executor.record(sizes, addresses);
  result.microseconds =
      1e6 * median(time_replays(*recording, *backend, result.replays)) / result.layers;
  result.qkv = steps.qkv();
  result.qkv.shape = {test.sequences, rows, test.heads + 2 * test.kv_heads, test.head_size};
  result.output = steps.output();
  return result;
}

}  // namespace nybble::bench
