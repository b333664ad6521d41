#include "graph/ops/cast.h"

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  return {{node.as<CastOp>().dtype, node.input(0).shape}};
}

void reference(const ReferenceArgs& args) {
  const Tensor& x = *args.inputs[0];
  const Tensor& y = args.outputs[0];
  const Tensor rounded = Tensor::empty(args.node.as<CastOp>().dtype, x.shape);
  for (int64_t i = 0, count = x.count(); i < count; ++i) {
    store_number(rounded.data, rounded.dtype, i, load_number(x.data, x.dtype, i));
    store_number(y.data, y.dtype, i, load_number(rounded.data, rounded.dtype, i));
  }
}

}  // namespace

OpDefinition define_cast() {
  return {.name = CastOp::kName,
          .inputs = {{"x", InputKind::any}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
