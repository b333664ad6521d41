#include <algorithm>
#include <array>
#include <cmath>

#include "conformance/case.h"
#include "core/error.h"
#include "graph/ops/dense_attention.h"

namespace nybble::test {
namespace {

using Op = DenseAttentionOp;

enum class Mask : uint8_t { none, of_keys, of_rows, of_heads };
enum class Tables : uint8_t { none, shared, of_batch };

struct Variant {
  const char* name;
  Op op;
  Mask mask = Mask::none;
  Tables tables = Tables::none;
  bool bounds = false;
  int64_t queries = 0;  // If not 0, fixed, and unlike the number of keys.
  std::vector<int64_t> lengths = {1, 65, 200};
};

// Hides whole tiles, single keys and, where each row has a mask of its own, all of some rows.
void hide_some(const Tensor& mask) {
  const int64_t keys = mask.shape[3];
  for (int64_t i = 0; i < mask.count(); ++i) {
    const int64_t row = i / keys;
    const int64_t key = i % keys;
    if ((row % 2 == 1 && key < 130 && key + 1 < keys) || key % 5 == 3 || row % 11 == 7) {
      floats(mask)[i] = row % 4 == 1 && row % 11 != 7 ? -1e30F : -INFINITY;
    }
  }
}

// With an empty segment and one of a single row.
void fill_bounds(const Tensor& bounds, int64_t rows) {
  const auto end = static_cast<int32_t>(rows);
  std::ranges::copy(std::array{0, 1, 1, 1 + end / 7, 1 + end / 2, end}, ints(bounds).begin());
}

void add_variant(Cases& cases, DType dtype, Variant variant) {
  Op& op = variant.op;
  if (op.kv_heads == 0) op.kv_heads = op.heads;
  op.scale = 1.5F / std::sqrt(static_cast<float>(op.head_size));
  GraphBuilder b;
  const Dim batch = b.symbol("batch");
  const Dim keys = b.symbol("keys");
  const Dim rows = variant.queries == 0 ? keys : Dim{variant.queries};
  const Dim rotated = op.unrotated == 0 ? keys : b.sum({keys, {-op.unrotated}});

  // The harness gives each position an array of its own, as wide as a joint projection.
  op.key_column = op.heads * op.head_size;
  op.value_column = op.key_column + op.kv_heads * op.head_size;
  const Dim width{op.value_column + op.kv_heads * op.head_size};
  std::vector<ValueId> inputs(Op::kSin + 1, kAbsent);
  inputs[Op::kQueries] =
      b.input("queries", dtype, {batch, rows, variant.queries == 0 ? width : Dim{op.key_column}});
  inputs[Op::kKeys] = b.input("keys", dtype, {batch, keys, width});
  inputs[Op::kValues] = b.input("values", dtype, {batch, keys, width});
  if (variant.mask != Mask::none) {
    const bool of_heads = variant.mask == Mask::of_heads;
    inputs[Op::kMask] = b.input("mask", DType::f32,
                                {of_heads ? Dim{1} : batch,
                                 {of_heads ? op.heads : 1},
                                 variant.mask == Mask::of_keys ? Dim{1} : rows,
                                 keys});
  }
  if (variant.bounds) inputs[Op::kBounds] = b.input("bounds", DType::i32, {{6}});
  if (variant.tables != Tables::none) {
    const std::vector<Dim> shape{
        variant.tables == Tables::shared ? Dim{1} : batch, rotated, {op.head_size}};
    inputs[Op::kCos] = b.input("cos", DType::f32, shape);
    inputs[Op::kSin] = b.input("sin", DType::f32, shape);
  }
  b.node(op, inputs);

  const auto edit = [=](std::span<const Tensor> arrays) {
    if (variant.mask != Mask::none) hide_some(arrays[inputs[Op::kMask]]);
    if (variant.bounds) fill_bounds(arrays[inputs[Op::kBounds]], arrays[0].shape[1]);
    if (variant.tables == Tables::none) return;
    const std::span<float> cos = floats(arrays[inputs[Op::kCos]]);
    const std::span<float> sin = floats(arrays[inputs[Op::kSin]]);
    for (size_t i = 0; i < cos.size(); ++i) {
      sin[i] = std::sin(3 * cos[i]);
      cos[i] = std::cos(3 * cos[i]);
    }
  };
  Case test{.name = variant.name,
            .tolerance = dtype == DType::f32 ? rounding_tolerance(dtype) : kAttentionTolerance};
  for (const int64_t length : variant.lengths) {
    Step& step = test.steps.emplace_back(Sizes{length > 100 ? 2 : 3, length}, edit);
    if (op.unrotated != 0) step.sizes.push_back(length - op.unrotated);
  }
  add_case(cases, std::move(test), b);
}

}  // namespace

void add_dense_attention_cases(Cases& cases, DType dtype) {
  for (const int32_t size : {8, 32, 40, 64, 72, 80, 96, 128, 256}) {
    add_variant(cases, dtype, {.name = "plain", .op = {.heads = 2, .head_size = size}});
    cases.back().name += text(", head size {}", size);
  }
  const std::vector<Variant> variants{
      {.name = "a class token and rotated pairs",
       .op = {.heads = 2, .head_size = 64, .pairs = true, .unrotated = 1},
       .tables = Tables::shared,
       .lengths = {1, 2, 577}},
      {.name = "rotated pairs",
       .op = {.heads = 2, .head_size = 96, .pairs = true},
       .tables = Tables::shared,
       .lengths = {384}},
      {.name = "rotated halves", .op = {.heads = 3, .head_size = 72}, .tables = Tables::of_batch},
      {.name = "segments",
       .op = {.heads = 2, .head_size = 72},
       .tables = Tables::shared,
       .bounds = true,
       .lengths = {2, 65, 450}},
      {.name = "causal segments",
       .op = {.heads = 1, .head_size = 64, .causal = true},
       .bounds = true},
      {.name = "causal, grouped",
       .op = {.heads = 4, .kv_heads = 2, .head_size = 64, .causal = true},
       .lengths = {1, 77, 330}},
      {.name = "causal, few queries",
       .op = {.heads = 2, .head_size = 64, .causal = true},
       .queries = 70},
      {.name = "pooling",
       .op = {.heads = 2, .head_size = 128},
       .queries = 1,
       .lengths = {0, 1, 577}},
      {.name = "pooling, wide", .op = {.heads = 2, .head_size = 192}, .queries = 1},
      {.name = "padded keys", .op = {.heads = 3, .head_size = 32}, .mask = Mask::of_keys},
      {.name = "a mask for each row",
       .op = {.heads = 2, .head_size = 64},
       .mask = Mask::of_rows,
       .lengths = {1, 65, 340}},
      {.name = "a bias for each head, causal",
       .op = {.heads = 2, .head_size = 64, .causal = true},
       .mask = Mask::of_heads},
  };
  for (const Variant& variant : variants) add_variant(cases, dtype, variant);
}

}  // namespace nybble::test
