#include "graph/ops/constant.h"

#include <algorithm>

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const Shape shape = node.as<ConstantOp>().shape;
  node.expect_values(ConstantOp::kValues, element_count(shape));
  ValueType result;
  for (const int64_t size : shape) result.shape.push_back({size});
  return {result};
}

void reference(const ReferenceArgs& args) {
  std::copy_n(args.weight(ConstantOp::kValues), args.outputs[0].count(), args.output());
}

}  // namespace

OpDefinition define_constant() {
  return {.name = ConstantOp::kName,
          .weights = {{.name = "values", .optional = false}},
          .view = true,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
