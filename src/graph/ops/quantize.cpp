#include "graph/ops/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "formats/quantize.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  check_quantization(node.as<QuantizeOp>());
  if (node.input(0).shape.empty()) node.refuse(0, "at least one axis");
  return {node.input(0)};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<QuantizeOp>();
  const int64_t width = args.width(0);
  std::copy_n(args.input(0), args.outputs[0].count(), args.output());
#pragma omp parallel for
  for (int64_t row = 0; row < args.rows(0); ++row) {
    fake_quantize_row(op.format, std::span(args.output() + row * width, width), op.amax);
  }
}

}  // namespace

void check_quantization(const QuantizeOp& op) {
  require(op.format <= Format::int4 && is_quantized(encoding_of(op.format)),
          "expected a 4-bit or 8-bit format");
  require(std::isfinite(op.amax) && op.amax >= 0,
          "amax: expected a finite number of at least 0, found {}", op.amax);
}

OpDefinition define_quantize() {
  return {.name = QuantizeOp::kName,
          .inputs = {{"x", InputKind::any_float}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
