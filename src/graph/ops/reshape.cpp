#include "graph/ops/reshape.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

constexpr int64_t kInferred = -1;

std::vector<ValueType> infer(const Signature& node) {
  const std::vector<Dim> asked = decode(node.as<ReshapeOp>().axes);
  const ValueType& x = node.input(0);
  ValueType result{x.dtype, asked};
  const auto inferred = std::ranges::find(result.shape, Dim{kInferred});
  if (inferred != result.shape.end()) *inferred = {1};
  node.expect_valid(result);
  const Dim count = product(x.shape);
  if (inferred != result.shape.end()) {
    *inferred = quotient(count, product(result.shape)).value_or(Dim{0});
  }
  require(simplify(node.graph(), {{count}}) == simplify(node.graph(), {{product(result.shape)}}),
          "cannot view shape {} as {}", node.describe(x.shape), node.describe(asked));
  return {result};
}

void reference(const ReferenceArgs& args) {
  std::memcpy(args.outputs[0].data, args.inputs[0]->data, args.outputs[0].bytes());
}

}  // namespace

ReshapeOp ReshapeOp::to(const std::vector<Dim>& shape) { return {encode(shape)}; }

OpDefinition define_reshape() {
  return {.name = ReshapeOp::kName,
          .inputs = {{"x", InputKind::any}},
          .view = true,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
