#include "graph/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/numeric.h"
#include "formats/quantize.h"
#include "formats/scalars.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

void check_attributes(const AttentionOp& op) {
  require(op.kv_heads > 0 && op.heads > 0 && op.heads % op.kv_heads == 0,
          "expected heads to be a multiple of kv_heads, found {} and {}", op.heads, op.kv_heads);
  require(op.head_size > 0, "head_size: expected more than 0, found {}", op.head_size);
  require(op.window >= 0, "window: expected at least 0, found {}", op.window);
  require(std::isfinite(op.scale), "scale: expected a finite number, found {}", op.scale);
  require(op.chunk >= 0, "chunk: expected at least 0, found {}", op.chunk);
  require(op.temperature_step >= 0 && std::isfinite(op.temperature_slope),
          "temperature: expected a step from 0 up and a finite slope, found {} and {}",
          op.temperature_step, op.temperature_slope);
  for (const float scale : {op.key_scale, op.value_scale}) {
    require(op.fp8_cache ? std::isfinite(scale) && scale > 0 : scale == 1,
            "expected a cache scale that is finite and positive, and 1 for bf16, found {}", scale);
  }
  require(!op.keys_are_values || op.key_scale == op.value_scale,
          "expected one scale for keys that are values, found {} and {}", op.key_scale,
          op.value_scale);
  require(!op.rounds_output() || op.can_round_output(),
          "output_format: expected calibrated nvfp4 or fp8, on separate values in blocks of 16");
  check_epsilon(op.norm_epsilon);
}

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<AttentionOp>();
  check_attributes(op);
  const Dim tokens = node.shape(AttentionOp::kQkv, 2)[0];
  const Dim sequences = node.shape(AttentionOp::kPageTable, 2)[0];
  const int64_t head_size = op.head_size;
  node.expect_shape(AttentionOp::kQkv,
                    {tokens, {element_count({int64_t{op.heads} + op.cached_heads(), head_size})}});
  node.expect_shape(AttentionOp::kPositions, {tokens});
  node.expect_shape(AttentionOp::kRowSequences, {tokens});
  node.expect_shape(AttentionOp::kSpans, {sequences, {2}});

  require((node.weight(AttentionOp::kQueryGain) == nullptr) ==
              (node.weight(AttentionOp::kKeyGain) == nullptr),
          "expected gains for both queries and keys, or for neither");
  node.expect_values(AttentionOp::kQueryGain, head_size);
  node.expect_values(AttentionOp::kKeyGain, head_size);
  node.expect_values(AttentionOp::kSinks, op.heads);
  if (const Weight* frequencies = node.weight(AttentionOp::kFrequencies)) {
    check_frequencies(*frequencies, head_size);
  }
  return {{node.input(AttentionOp::kQkv).dtype, {tokens, {op.heads * head_size}}}};
}

StateNeed state(const Node& node) {
  const auto op = node.as<AttentionOp>();
  return {.kind = op.window == 0 ? StateKind::paged : StateKind::windowed,
          .unit_bytes = op.page_bytes()};
}

// Keeps a page as [position, keys then values, head, element].
class Reference {
 public:
  explicit Reference(const ReferenceArgs& args) : args_(args), op_(args.node.as<AttentionOp>()) {}

  void store(int64_t row) const {
    for (int32_t head = 0; head < op_.cached_heads(); ++head) {
      const std::vector<float> x = prepared_head(row, op_.heads + head);
      void* to = cached(row, position(row), head);
      if (op_.fp8_cache) {
        std::ranges::transform(x, static_cast<uint8_t*>(to),
                               [&](float each) { return encode_e4m3(each / cache_scale(head)); });
      } else {
        std::ranges::transform(x, static_cast<uint16_t*>(to), encode_bf16);
      }
    }
  }

  void attend(int64_t row, int32_t head, float* output) const {
    const std::vector<float> query = prepared_head(row, head);
    const int32_t kv_head = head / (op_.heads / op_.kv_heads);
    const int32_t first = op_.first_visible(position(row));
    const float scale = op_.scale * query_factor(op_, position(row));
    std::vector<float> x(op_.head_size);
    std::vector<float> scores(position(row) + 1 - first);
    for (int32_t i = 0; i < std::ssize(scores); ++i) {
      load(row, first + i, kv_head, x.data());
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int32_t d = 0; d < op_.head_size; ++d) sum += query[d] * x[d];
      scores[i] = sum * scale;
    }
    const float* sinks = args_.weight(AttentionOp::kSinks);
    const float sink = sinks == nullptr ? -INFINITY : sinks[head];
    const float largest = std::max(std::ranges::max(scores), sink);
    double total = std::exp(sink - largest);
    for (float& score : scores) total += score = std::exp(score - largest);
    for (int32_t i = 0; i < std::ssize(scores); ++i) {
      load(row, first + i, op_.cached_heads() - op_.kv_heads + kv_head, x.data());
      const auto share = static_cast<float>(scores[i] / total);
#pragma omp simd
      for (int32_t d = 0; d < op_.head_size; ++d) output[d] += share * x[d];
    }
  }

  bool is_padding(int64_t row) const { return sequence(row) < 0; }

 private:
  int32_t position(int64_t row) const { return args_.input<int32_t>(AttentionOp::kPositions)[row]; }
  int32_t sequence(int64_t row) const {
    return args_.input<int32_t>(AttentionOp::kRowSequences)[row];
  }

  float cache_scale(int32_t head) const {
    return head < op_.kv_heads ? op_.key_scale : op_.value_scale;
  }

  void* cached(int64_t row, int32_t at, int32_t head) const {
    const int32_t* pages = args_.input<int32_t>(AttentionOp::kPageTable) +
                           sequence(row) * args_.width(AttentionOp::kPageTable);
    const int64_t token = pages[at / kPageTokens] * kPageTokens + at % kPageTokens;
    return static_cast<std::byte*>(args_.state) +
           (token * op_.cached_heads() + head) * op_.head_size * op_.cached_bytes();
  }

  void load(int64_t row, int32_t at, int32_t head, float* x) const {
    const void* from = cached(row, at, head);
    const int32_t size = op_.head_size;
    if (op_.fp8_cache) {
      for (int32_t d = 0; d < size; ++d) {
        x[d] = decode_e4m3(static_cast<const uint8_t*>(from)[d]) * cache_scale(head);
      }
    } else {
#pragma omp simd
      for (int32_t d = 0; d < size; ++d) x[d] = decode_bf16(static_cast<const uint16_t*>(from)[d]);
    }
  }

  // A head of the input, after the norm and the rotation unless it is a value head.
  std::vector<float> prepared_head(int64_t row, int64_t head) const {
    const float* first = args_.input(AttentionOp::kQkv) + row * args_.width(AttentionOp::kQkv) +
                         head * op_.head_size;
    std::vector<float> x(first, first + op_.head_size);
    if (head >= op_.heads + op_.kv_heads) return x;
    if (const float* gain =
            args_.weight(head < op_.heads ? AttentionOp::kQueryGain : AttentionOp::kKeyGain)) {
      normalize_row(x, gain, op_.norm_epsilon);
    }
    if (const auto& frequencies = args_.weights[AttentionOp::kFrequencies]) {
      rotate_head(x.data(), position(row), *frequencies, op_.rope);
    }
    return x;
  }

  const ReferenceArgs& args_;
  AttentionOp op_;
};

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<AttentionOp>();
  const Reference attention(args);
  const int64_t rows = args.rows(AttentionOp::kQkv);
  std::fill_n(args.output(), args.outputs[0].count(), 0.0F);
  for (int64_t row = 0; row < rows; ++row) {
    if (!attention.is_padding(row)) attention.store(row);
  }
#pragma omp parallel for schedule(dynamic)
  for (int64_t row = 0; row < rows; ++row) {
    for (int32_t head = 0; head < op.heads && !attention.is_padding(row); ++head) {
      attention.attend(row, head, args.output() + (row * op.heads + head) * op.head_size);
    }
    if (!op.rounds_output()) continue;
    const auto width = static_cast<size_t>(args.outputs[0].shape[1]);
    fake_quantize_row(op.output_format, {args.output() + row * width, width}, op.output_amax);
  }
}

}  // namespace

OpDefinition define_attention() {
  return {.name = AttentionOp::kName,
          .inputs = {{"qkv"},
                     {"positions", InputKind::i32},
                     {"row_sequences", InputKind::i32},
                     {"spans", InputKind::i32},
                     {"page_table", InputKind::i32}},
          .weights = {{"query gain"}, {"key gain"}, {"frequencies"}, {"sinks"}},
          .infer = infer,
          .reference = reference,
          .state = state};
}

}  // namespace nybble
