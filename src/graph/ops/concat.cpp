#include "graph/ops/concat.h"

#include <algorithm>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  ValueType joined = node.input(0);
  const int32_t inner_axes = node.as<ConcatOp>().inner_axes;
  if (inner_axes < 0 || inner_axes >= std::ssize(joined.shape)) node.refuse(0, "the axis to join");
  const size_t axis = joined.shape.size() - 1 - inner_axes;
  std::vector<Dim> sizes;
  for (size_t part = 0; part < node.input_count(); ++part) {
    joined.shape[axis] = sizes.emplace_back(node.shape(part, joined.shape.size())[axis]);
    node.expect_shape(part, joined.shape);
  }
  const std::optional<Dim> total = find_sum(node.graph(), sizes);
  require(total.has_value(), "no size is the sum of {}", node.describe(sizes));
  joined.shape[axis] = *total;
  return {joined};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<ConcatOp>();
  float* output = args.output();
  for (int64_t row = 0; output < args.output() + args.outputs[0].count(); ++row) {
    for (size_t part = 0; part < args.inputs.size(); ++part) {
      const int64_t width = op.columns(args.shape(part));
      output = std::copy_n(args.input(part) + row * width, width, output);
    }
  }
}

}  // namespace

OpDefinition define_concat() {
  return {.name = ConcatOp::kName,
          .inputs = {{"a part", InputKind::precise}},
          .variadic = true,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
