#include "graph/ops/cast.h"

#include <algorithm>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const DType dtype = node.as<CastOp>().dtype;
  require(is_float(dtype), "can only cast to a float type");
  return {{dtype, node.input(0).shape}};
}

void reference(const ReferenceArgs& args) {
  const Tensor rounded = args.inputs[0]->to(args.node.as<CastOp>().dtype).to(DType::f32);
  std::copy_n(rounded.as<float>(), rounded.count(), args.output());
}

}  // namespace

OpDefinition define_cast() {
  return {.name = CastOp::kName,
          .inputs = {{"x", InputKind::any_float}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
