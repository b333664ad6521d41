#include "graph/ops/reshape.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "core/error.h"
#include "graph/ops/definitions.h"
#include "graph/shapes.h"

namespace nybble {
namespace {

constexpr int64_t kInferred = -1;

std::vector<Dim> decode(std::span<const int64_t> axes) {
  std::vector<Dim> shape;
  while (!axes.empty()) {
    require(axes.size() >= 2 && axes[1] >= 0 && axes[1] <= std::ssize(axes) - 2,
            "the list of axes is cut off");
    const auto symbols = axes.subspan(2, axes[1]);
    shape.push_back({axes[0], {symbols.begin(), symbols.end()}});
    axes = axes.subspan(2 + symbols.size());
  }
  return shape;
}

// What `part` must be multiplied by to give `whole`, if that exists.
Dim quotient(const Dim& whole, const Dim& part) {
  Dim result{part.factor == 0 ? 0 : whole.factor / part.factor};
  std::ranges::set_difference(whole.symbols, part.symbols, std::back_inserter(result.symbols));
  return result;
}

std::vector<ValueType> infer(const Signature& node) {
  const std::vector<Dim> asked = decode(node.as<ReshapeOp>().axes);
  const ValueType& x = node.input(0);
  ValueType result{x.dtype, asked};
  const auto inferred = std::ranges::find(result.shape, Dim{kInferred});
  if (inferred != result.shape.end()) *inferred = {1};
  node.expect_valid(result);
  if (inferred != result.shape.end()) *inferred = quotient(product(x.shape), product(result.shape));
  require(product(result.shape) == product(x.shape), "cannot view shape {} as {}",
          node.describe(x.shape), node.describe(asked));
  return {result};
}

void reference(const ReferenceArgs& args) {
  std::memcpy(args.outputs[0].data, args.inputs[0]->data, args.outputs[0].bytes());
}

}  // namespace

ReshapeOp ReshapeOp::to(const std::vector<Dim>& shape) {
  ReshapeOp op;
  for (const Dim& dim : shape) {
    op.axes.push_back(dim.factor);
    op.axes.push_back(std::ssize(dim.symbols));
    op.axes.insert(op.axes.end(), dim.symbols.begin(), dim.symbols.end());
  }
  return op;
}

OpDefinition define_reshape() {
  return {.name = ReshapeOp::kName,
          .inputs = {{"x", InputKind::any}},
          .view = true,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
