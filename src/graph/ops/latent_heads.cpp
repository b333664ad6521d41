#include "graph/ops/latent_heads.h"

#include <algorithm>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

constexpr int32_t kMostOfEach = 1 << 14;

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<LatentHeadsOp>();
  for (const int32_t size : {op.heads, op.rotated, op.latent}) {
    require(size > 0 && size <= kMostOfEach,
            "expected heads, rotated and latent from 1 to {}, found {}", kMostOfEach, size);
  }
  require(op.plain > 0 && op.plain <= LatentHeadsOp::kMostPlain,
          "plain: expected 1 to {}, found {}", LatentHeadsOp::kMostPlain, op.plain);
  check_epsilon(op.epsilon);
  const Dim tokens = node.shape(LatentHeadsOp::kQueries, 2)[0];
  node.expect_shape(LatentHeadsOp::kQueries, {tokens, {op.rotated_at(1, 0)}});
  node.expect_shape(LatentHeadsOp::kKeys,
                    {tokens, {std::max(node.width(LatentHeadsOp::kKeys), op.head_size())}});
  node.expect_matrices(LatentHeadsOp::kMatrices, {op.heads, op.plain, op.latent});
  node.expect_values(LatentHeadsOp::kGain, op.latent);
  return {{node.input(LatentHeadsOp::kQueries).dtype, {tokens, {op.output_at(1, 0)}}}};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<LatentHeadsOp>();
  const float* query = args.input(LatentHeadsOp::kQueries);
  const float* key = args.input(LatentHeadsOp::kKeys);
  float* y = args.output();
  for (int64_t token = 0; token < args.rows(LatentHeadsOp::kQueries); ++token) {
    const float* plain = query + int64_t{op.heads} * op.rotated;
    for (int64_t head = 0; head < op.heads; ++head, query += op.rotated, plain += op.plain) {
      y = std::copy_n(query, op.rotated, y);
      const float* matrix = args.weight_part(LatentHeadsOp::kMatrices, head, op.heads);
      for (int64_t n = 0; n < op.latent; ++n, ++y) {
        *y = 0;
        for (int64_t k = 0; k < op.plain; ++k) *y += plain[k] * matrix[k * op.latent + n];
      }
    }
    y = std::copy_n(key, op.head_size(), y);
    normalize_row({y - op.latent, y}, args.weight(LatentHeadsOp::kGain), op.epsilon);
    query = plain;
    key += args.width(LatentHeadsOp::kKeys);
  }
}

}  // namespace

OpDefinition define_latent_heads() {
  return {.name = LatentHeadsOp::kName,
          .inputs = {{"queries"}, {"keys"}},
          .weights = {{"matrices", false}, {"gain", false}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
