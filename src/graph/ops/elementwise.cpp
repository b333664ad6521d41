#include "graph/ops/elementwise.h"

#include <array>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

bool gives_whole_numbers(Function function) {
  using enum Function;
  return function == floor || function == round || (function >= equal && function <= less_equal);
}

std::vector<ValueType> infer(const Signature& node) {
  const Function function = node.as<ElementwiseOp>().function;
  require(function <= Function::where, "unknown function {}", static_cast<int>(function));
  ValueType result;
  bool has_value = false;
  for (int i = 0; i <= ElementwiseOp::kC; ++i) {
    if (!node.has_input(i)) continue;
    require(i < operand_count(function), "expected {} operands", operand_count(function));
    const auto shape = broadcast(result.shape, node.input(i).shape);
    if (!shape) node.refuse(i, "a shape that broadcasts with " + node.describe(result.shape));
    result.shape = *shape;
    if (node.input(i).dtype == DType::bf16 && !gives_whole_numbers(function)) {
      result.dtype = DType::bf16;
    }
    has_value = true;
  }
  require(has_value, "expected at least one operand that is a value");
  return {result};
}

// The element of x that meets element `index` of an array that it broadcasts to.
float element_at(const Tensor& x, const Shape& shape, int64_t index) {
  int64_t at = 0;
  int64_t stride = 1;
  auto whole = shape.rbegin();
  for (auto size = x.shape.rbegin(); size != x.shape.rend(); stride *= *size++, index /= *whole++) {
    at += index % *whole % *size * stride;
  }
  return x.as<float>()[at];
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<ElementwiseOp>();
  const Tensor& y = args.outputs[0];
  for (int64_t index = 0, count = y.count(); index < count; ++index) {
    std::array x{op.a, op.b, op.c};
    for (size_t i = 0; i < x.size(); ++i) {
      if (args.inputs[i]) x[i] = element_at(*args.inputs[i], y.shape, index);
    }
    args.output()[index] = apply(op.function, x[0], x[1], x[2]);
  }
}

}  // namespace

OpDefinition define_elementwise() {
  return {.name = ElementwiseOp::kName,
          .inputs = {{"a", InputKind::precise, true},
                     {"b", InputKind::precise, true},
                     {"c", InputKind::precise, true}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
