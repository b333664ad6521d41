#include "graph/ops/binary.h"

#include <algorithm>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  require(node.as<BinaryOp>().kind <= BinaryOp::Kind::multiply, "unknown kind of operation");
  const Weight* constant = node.weight(BinaryOp::kConstant);
  require(node.has_input(BinaryOp::kB) == (constant == nullptr),
          "expected b as either an input or a weight");
  const std::span<const Dim> a = node.input(BinaryOp::kA).shape;
  for (size_t rank = 0; rank <= a.size(); ++rank) {
    if (constant != nullptr
            ? product(a.last(rank)) == Dim{constant->matrices * constant->rows * constant->columns}
            : std::ranges::equal(a.last(rank), node.input(BinaryOp::kB).shape)) {
      return {node.input(BinaryOp::kA)};
    }
  }
  if (constant == nullptr) node.refuse(BinaryOp::kB, "the last axes of " + node.describe(a));
  fail("b ({}): expected the last axes of {}, found {}", constant->name, node.describe(a),
       to_string(Shape{constant->matrices, constant->rows, constant->columns}));
}

void reference(const ReferenceArgs& args) {
  const bool add = args.node.as<BinaryOp>().kind == BinaryOp::Kind::add;
  const float* a = args.input(BinaryOp::kA);
  const Tensor& b =
      args.inputs[BinaryOp::kB] ? *args.inputs[BinaryOp::kB] : *args.weights[BinaryOp::kConstant];
  for (int64_t i = 0, count = args.outputs[0].count(), period = b.count(); i < count; ++i) {
    const float other = b.as<float>()[i % period];
    args.output()[i] = add ? a[i] + other : a[i] * other;
  }
}

}  // namespace

OpDefinition define_binary() {
  return {.name = BinaryOp::kName,
          .inputs = {{.name = "a"}, {.name = "b", .optional = true}},
          .weights = {{"b"}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
