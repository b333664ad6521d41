#include "graph/ops/matmul.h"

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  ValueType result = node.input(MatmulOp::kA);
  const size_t rank = result.shape.size();
  if (rank < 2) node.refuse(MatmulOp::kA, "at least two axes");
  std::vector<Dim> b = result.shape;
  result.shape.back() = b[rank - 2] = node.shape(MatmulOp::kB, rank)[rank - 2];
  node.expect_shape(MatmulOp::kB, b);
  return {result};
}

void reference(const ReferenceArgs& args) {
  const Tensor& y = args.outputs[0];
  const int64_t depth = args.width(MatmulOp::kA);
  const int64_t columns = y.shape.back();
  const int64_t rows = y.shape[y.shape.size() - 2];
  for (int64_t row = 0; row * columns < y.count(); ++row) {
    project_row({.up = args.input(MatmulOp::kB) + row / rows * columns * depth},
                std::span(args.input(MatmulOp::kA) + row * depth, depth),
                std::span(args.output() + row * columns, columns));
  }
}

}  // namespace

OpDefinition define_matmul() {
  return {
      .name = MatmulOp::kName, .inputs = {{"a"}, {"b"}}, .infer = infer, .reference = reference};
}

}  // namespace nybble
