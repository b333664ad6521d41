#include "graph/ops/concat.h"

#include <algorithm>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  ValueType joined = node.input(0);
  int64_t total = 0;
  for (size_t part = 0; part < node.input_count(); ++part) {
    const int64_t width = node.width(part);
    joined.shape.back() = {width};
    node.expect_shape(part, joined.shape);
    require(!__builtin_add_overflow(total, width, &total), "the result is too wide");
  }
  joined.shape.back() = {total};
  return {joined};
}

void reference(const ReferenceArgs& args) {
  float* output = args.output();
  for (int64_t row = 0; row < args.rows(0); ++row) {
    for (size_t part = 0; part < args.inputs.size(); ++part) {
      output = std::copy_n(args.input(part) + row * args.width(part), args.width(part), output);
    }
  }
}

}  // namespace

OpDefinition define_concat() {
  return {.name = ConcatOp::kName,
          .inputs = {{"a part"}},
          .variadic = true,
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
