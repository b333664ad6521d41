#include "graph/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/numeric.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<AttentionOp>();
  require(op.kv_heads > 0 && op.heads > 0 && op.heads % op.kv_heads == 0,
          "expected heads to be a multiple of kv_heads, found {} and {}", op.heads, op.kv_heads);
  require(op.head_size > 0, "head_size: expected more than 0, found {}", op.head_size);
  require(op.window >= 0, "window: expected at least 0, found {}", op.window);
  require(std::isfinite(op.scale), "scale: expected a finite number, found {}", op.scale);
  check_epsilon(op.norm_epsilon);

  const Dim tokens = node.shape(AttentionOp::kQkv, 2)[0];
  const Dim sequences = node.shape(AttentionOp::kPageTable, 2)[0];
  const int64_t head_size = op.head_size;
  node.expect_shape(AttentionOp::kQkv,
                    {tokens, {element_count({op.heads + int64_t{2} * op.kv_heads, head_size})}});
  node.expect_shape(AttentionOp::kPositions, {tokens});
  node.expect_shape(AttentionOp::kRowSequences, {tokens});
  node.expect_shape(AttentionOp::kSpans, {sequences, {2}});

  require((node.weight(AttentionOp::kQueryGain) == nullptr) ==
              (node.weight(AttentionOp::kKeyGain) == nullptr),
          "expected gains for both queries and keys, or for neither");
  node.expect_values(AttentionOp::kQueryGain, head_size);
  node.expect_values(AttentionOp::kKeyGain, head_size);
  if (const Weight* frequencies = node.weight(AttentionOp::kFrequencies)) {
    check_frequencies(*frequencies, head_size);
  }
  return {{node.input(AttentionOp::kQkv).dtype, {tokens, {op.heads * head_size}}}};
}

StateNeed state(const Node& node) {
  const auto op = node.as<AttentionOp>();
  return {.kind = op.window == 0 ? StateKind::paged : StateKind::windowed,
          .unit_bytes = 2 * kPageTokens * op.kv_heads * op.head_size * size_of(DType::bf16)};
}

// Keeps a page as [position, keys then values, head, element].
class Reference {
 public:
  explicit Reference(const ReferenceArgs& args) : args_(args), op_(args.node.as<AttentionOp>()) {}

  void store(int64_t row) const {
    for (int32_t head = 0; head < 2 * op_.kv_heads; ++head) {
      std::ranges::transform(prepared_head(row, op_.heads + head), cached(row, position(row), head),
                             encode_bf16);
    }
  }

  void attend(int64_t row, int32_t head, float* output) const {
    const std::vector<float> query = prepared_head(row, head);
    const int32_t kv_head = head / (op_.heads / op_.kv_heads);
    const int32_t first = op_.window == 0 ? 0 : std::max(0, position(row) + 1 - op_.window);
    std::vector<float> scores(position(row) + 1 - first);
    for (int32_t i = 0; i < std::ssize(scores); ++i) {
      const uint16_t* key = cached(row, first + i, kv_head);
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int32_t d = 0; d < op_.head_size; ++d) sum += query[d] * decode_bf16(key[d]);
      scores[i] = sum * op_.scale;
    }
    const float largest = std::ranges::max(scores);
    float total = 0;
    for (float& score : scores) total += score = std::exp(score - largest);
    for (int32_t i = 0; i < std::ssize(scores); ++i) {
      const uint16_t* value = cached(row, first + i, op_.kv_heads + kv_head);
      const float share = scores[i] / total;
#pragma omp simd
      for (int32_t d = 0; d < op_.head_size; ++d) output[d] += share * decode_bf16(value[d]);
    }
  }

  bool is_padding(int64_t row) const { return sequence(row) < 0; }

 private:
  int32_t position(int64_t row) const { return args_.input<int32_t>(AttentionOp::kPositions)[row]; }
  int32_t sequence(int64_t row) const {
    return args_.input<int32_t>(AttentionOp::kRowSequences)[row];
  }

  uint16_t* cached(int64_t row, int32_t at, int32_t head) const {
    const int32_t* pages = args_.input<int32_t>(AttentionOp::kPageTable) +
                           sequence(row) * args_.width(AttentionOp::kPageTable);
    const int64_t token = pages[at / kPageTokens] * kPageTokens + at % kPageTokens;
    return static_cast<uint16_t*>(args_.state) + (token * 2 * op_.kv_heads + head) * op_.head_size;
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
          .weights = {{"query gain"}, {"key gain"}, {"frequencies"}},
          .infer = infer,
          .reference = reference,
          .state = state};
}

}  // namespace nybble
