#include "graph/ops/dense_attention.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

using Op = DenseAttentionOp;

void check_operands(const Signature& node, const Op& op) {
  const Dim batch = node.shape(Op::kQueries, 3)[0];
  const Dim keys = node.shape(Op::kKeys, 3)[1];
  for (const auto& [position, first, heads] : {std::tuple{Op::kQueries, op.query_column, op.heads},
                                               {Op::kKeys, op.key_column, op.kv_heads},
                                               {Op::kValues, op.value_column, op.kv_heads}}) {
    const int64_t width = node.width(position);
    if (position != Op::kQueries) node.expect_shape(position, {batch, keys, {width}});
    if (first < 0 || first % 8 != 0 || width % 8 != 0 ||
        first + int64_t{heads} * op.head_size > width) {
      node.refuse(position, text("{} heads of {} from column {}, all in multiples of 8", heads,
                                 op.head_size, first));
    }
  }
}

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<Op>();
  require(op.kv_heads > 0 && op.heads > 0 && op.heads % op.kv_heads == 0,
          "expected a multiple of {} heads, found {}", op.kv_heads, op.heads);
  require(op.head_size > 0 && op.head_size % 8 == 0,
          "head size: expected a multiple of 8, found {}", op.head_size);
  require(std::isfinite(op.scale), "scale: expected a finite number, found {}", op.scale);
  check_operands(node, op);
  ValueType result = node.input(Op::kQueries);
  const Dim batch = result.shape[0];
  const Dim rows = result.shape[1];
  const Dim keys = node.input(Op::kKeys).shape[1];

  if (node.has_input(Op::kMask)) {
    const std::vector<Dim> scores{batch, {op.heads}, rows, keys};
    const std::vector<Dim>& mask = node.shape(Op::kMask, 4);
    if (broadcast(mask, scores) != scores || mask.back() != keys) {
      node.refuse(Op::kMask, "a shape that broadcasts to " + node.describe(scores));
    }
  }
  if (node.has_input(Op::kBounds)) node.shape(Op::kBounds, 1);
  require(rows == keys || !(node.has_input(Op::kBounds) || node.has_input(Op::kCos)),
          "bounds and rotary tables need as many queries as keys");
  require(node.has_input(Op::kCos) == node.has_input(Op::kSin), "expected cos and sin together");
  if (node.has_input(Op::kCos)) {
    const std::vector<Dim>& table = node.shape(Op::kCos, 3);
    const bool fits = op.unrotated >= 0 &&
                      simplify(node.graph(), {{table[1], {op.unrotated}, rows * Dim{-1}}}).empty();
    if (!fits || (table[0] != batch && table[0] != Dim{1}) || table[2] != Dim{op.head_size}) {
      node.refuse(Op::kCos, "a row for each rotated query");
    }
    node.expect_shape(Op::kSin, table);
  }
  result.shape.back() = {int64_t{op.heads} * op.head_size};
  return {rounded_type(op.rounding, result)};
}

// One head of a query, key or value, rotated if it should be.
std::vector<float> head_of(const ReferenceArgs& args, const Op& op, Op::Input position,
                           int64_t batch, int64_t row, int64_t column) {
  const Shape& shape = args.shape(position);
  const float* x = args.input(position) + (batch * shape[1] + row) * shape[2] + column;
  std::vector<float> head(x, x + op.head_size);
  if (position == Op::kValues || !args.inputs[Op::kCos] || row < op.unrotated) return head;
  const Shape& table = args.shape(Op::kCos);
  const int64_t at = (batch % table[0] * table[1] + row - op.unrotated) * op.head_size;
  const int64_t apart = op.pairs ? 1 : op.head_size / 2;
  for (int64_t i = 0; i < op.head_size; ++i) {
    const float turned = i / apart % 2 == 0 ? -x[i + apart] : x[i - apart];
    head[i] = x[i] * args.input(Op::kCos)[at + i] + turned * args.input(Op::kSin)[at + i];
  }
  return head;
}

void attend(const ReferenceArgs& args, const Op& op, int64_t batch, int64_t head, float* output) {
  const int64_t column = head / (op.heads / op.kv_heads) * op.head_size;
  std::vector<float> keys;
  std::vector<std::vector<float>> values;
  for (int64_t key = 0; key < args.shape(Op::kKeys)[1]; ++key) {
    const std::vector<float> k = head_of(args, op, Op::kKeys, batch, key, op.key_column + column);
    keys.insert(keys.end(), k.begin(), k.end());
    values.push_back(head_of(args, op, Op::kValues, batch, key, op.value_column + column));
  }
  for (int64_t row = 0; row < args.shape(Op::kQueries)[1]; ++row) {
    int64_t first = 0;
    int64_t end = op.causal ? std::min(row + 1, std::ssize(values)) : std::ssize(values);
    for (int64_t i = 0; args.inputs[Op::kBounds] && i < args.width(Op::kBounds); ++i) {
      const int64_t bound = args.input<int32_t>(Op::kBounds)[i];
      if (bound <= row) first = std::max(first, bound);
      if (bound > row) end = std::min(end, bound);
    }
    std::vector<float> scores(end - first);
    project_row({.up = keys.data() + first * op.head_size},
                head_of(args, op, Op::kQueries, batch, row, op.query_column + head * op.head_size),
                scores);
    for (float& score : scores) score *= op.scale;
    if (const float* mask = args.input(Op::kMask)) {
      const Shape& of = args.shape(Op::kMask);
      mask += ((batch % of[0] * of[1] + head % of[1]) * of[2] + row % of[2]) * of[3];
      for (int64_t key = first; key < end; ++key) scores[key - first] += mask[key];
    }
    if (std::ranges::all_of(scores, [](float score) { return score == -INFINITY; })) continue;
    softmax_row(scores);
    float* y = output + (row * op.heads + head) * op.head_size;
    for (int64_t key = first; key < end; ++key) {
      for (int64_t i = 0; i < op.head_size; ++i) y[i] += scores[key - first] * values[key][i];
    }
  }
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<Op>();
  const Tensor y = Tensor::zeros(DType::f32, args.outputs[0].shape);
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < y.shape[0] * op.heads; ++task) {
    const int64_t batch = task / op.heads;
    attend(args, op, batch, task % op.heads, y.as<float>() + batch * y.shape[1] * y.shape[2]);
  }
  write_rounded(op.rounding, y, args.outputs[0]);
}

}  // namespace

OpDefinition define_dense_attention() {
  return {.name = Op::kName,
          .inputs = {{"queries"},
                     {"keys"},
                     {"values"},
                     {"mask", InputKind::f32, true},
                     {"bounds", InputKind::i32, true},
                     {"cos", InputKind::f32, true},
                     {"sin", InputKind::f32, true}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
