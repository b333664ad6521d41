#include "graph/ops/head_linear.h"

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const bool transposed = node.as<HeadLinearOp>().transposed;
  const Weight& matrices = *node.weight(HeadLinearOp::kMatrices);
  const Dim tokens = node.shape(HeadLinearOp::kX, 3)[0];
  const int64_t depth = transposed ? matrices.rows : matrices.columns;
  const int64_t width = node.width(HeadLinearOp::kX);
  if (width < depth) node.refuse(HeadLinearOp::kX, text("heads of at least {}", depth));
  node.expect_shape(HeadLinearOp::kX, {tokens, {matrices.matrices}, {width}});
  return {{node.input(HeadLinearOp::kX).dtype,
           {tokens, {matrices.matrices}, {transposed ? matrices.columns : matrices.rows}}}};
}

void reference(const ReferenceArgs& args) {
  const bool transposed = args.node.as<HeadLinearOp>().transposed;
  const int64_t heads = args.shape(HeadLinearOp::kX)[1];
  const int64_t outputs = args.outputs[0].shape[2];
  const int64_t depth = args.weights[HeadLinearOp::kMatrices]->shape[transposed ? 1 : 2];
  for (int64_t row = 0; row < args.rows(HeadLinearOp::kX); ++row) {
    const float* x =
        args.input(HeadLinearOp::kX) + (row + 1) * args.width(HeadLinearOp::kX) - depth;
    const float* matrix = args.weight_part(HeadLinearOp::kMatrices, row % heads, heads);
    for (int64_t n = 0; n < outputs; ++n) {
      float sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += x[k] * matrix[transposed ? k * outputs + n : n * depth + k];
      }
      args.output()[row * outputs + n] = sum;
    }
  }
}

}  // namespace

OpDefinition define_head_linear() {
  return {.name = HeadLinearOp::kName,
          .inputs = {{"x"}},
          .weights = {{.name = "matrices", .optional = false}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
