#include "graph/ops/strided.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<StridedOp>();
  const ValueType result{node.input(0).dtype, decode(op.shape)};
  node.expect_valid(result);
  const std::vector<Dim> strides = decode(op.strides);
  node.expect_valid({.shape = strides});
  require(strides.size() == result.shape.size(), "expected a stride for each axis");
  for (const Dim& term : decode(op.offset)) node.expect_valid({.shape = {{1, term.symbols}}});
  return {result};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<StridedOp>();
  Tensor view = *args.inputs[0];
  view.data = view.as<float>() + op.walk(args.sizes, view.count()).offset;
  view.shape = args.outputs[0].shape;
  view.strides = evaluate(decode(op.strides), args.sizes);
  std::copy_n(view.contiguous().as<float>(), view.count(), args.output());
}

}  // namespace

Walk StridedOp::walk(const Sizes& sizes, int64_t count) const {
  const Shape lengths = evaluate(decode(shape), sizes);
  const std::array steps{evaluate(decode(strides), sizes)};
  if (element_count(lengths) == 0) return make_walk(lengths, steps);
  // In doubles, which are exact for any array that exists and cannot overflow.
  double first = 0;
  for (const int64_t term : evaluate(decode(offset), sizes)) first += static_cast<double>(term);
  double last = first;
  for (size_t axis = 0; axis < lengths.size(); ++axis) {
    last += static_cast<double>(lengths[axis] - 1) * static_cast<double>(steps[0][axis]);
  }
  require(first >= 0 && last < static_cast<double>(count),
          "a slice of shape {} reaches outside its array of {} elements", to_string(lengths),
          count);
  Walk result = make_walk(lengths, steps);
  result.offset = static_cast<int64_t>(first);
  return result;
}

OpDefinition define_strided() {
  return {.name = StridedOp::kName,
          .inputs = {{"x", InputKind::any_float}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
