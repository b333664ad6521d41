#include "graph/ops/quantize.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "formats/block_codec.h"
#include "formats/quantize.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

OutputRounding rounding_of(const QuantizeOp& op) { return {op.format, op.amax, op.codes}; }

std::vector<ValueType> infer(const Signature& node) {
  check_quantization(node.as<QuantizeOp>());
  if (node.input(0).shape.empty()) node.refuse(0, "at least one axis");
  return {rounded_type(rounding_of(node.as<QuantizeOp>()), node.input(0))};
}

void reference(const ReferenceArgs& args) {
  const Tensor values = Tensor::empty(DType::f32, args.shape(0));
  std::copy_n(args.input(0), values.count(), values.as<float>());
  write_rounded(rounding_of(args.node.as<QuantizeOp>()), values, args.outputs[0]);
}

}  // namespace

void check_quantization(const QuantizeOp& op) {
  require(op.format <= Format::int4 && is_quantized(encoding_of(op.format)),
          "expected a 4-bit or 8-bit format");
  require(std::isfinite(op.amax) && op.amax >= 0,
          "amax: expected a finite number of at least 0, found {}", op.amax);
}

ValueType rounded_type(const OutputRounding& rounding, ValueType type) {
  if (rounding.rounds()) check_quantization({rounding.format, rounding.amax});
  require(!rounding.codes || (rounding.format == Format::fp8 && rounding.amax > 0),
          "expected codes only for fp8 with an amax");
  if (rounding.codes) type.dtype = DType::u8;
  return type;
}

void write_rounded(const OutputRounding& rounding, const Tensor& values, const Tensor& output) {
  const int64_t count = values.count();
  auto* x = values.as<float>();
  if (rounding.codes) {
    const float step = fake_quantize_step(Format::fp8, 0, rounding.amax);
    for (int64_t i = 0; i < count; ++i) {
      output.as<uint8_t>()[i] = encode_element(Format::fp8, x[i], step);
    }
    return;
  }
  if (rounding.rounds() && count > 0) {
    const int64_t width = values.shape.back();
#pragma omp parallel for
    for (int64_t first = 0; first < count; first += width) {
      fake_quantize_row(rounding.format, std::span(x + first, width), rounding.amax);
    }
  }
  std::copy_n(x, count, output.as<float>());
}

OpDefinition define_quantize() {
  return {.name = QuantizeOp::kName,
          .inputs = {{"x", InputKind::any_float}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
