#include "graph/ops/rope.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  node.expect_shape(RopeOp::kPositions, {node.shape(RopeOp::kX, 3)[0]});
  check_frequencies(*node.weight(RopeOp::kFrequencies), node.width(RopeOp::kX));
  return {node.input(RopeOp::kX)};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<RopeOp>();
  const int64_t heads = args.shape(RopeOp::kX)[1];
  std::copy_n(args.input(RopeOp::kX), args.outputs[0].count(), args.output());
  for (int64_t row = 0; row < args.rows(RopeOp::kX); ++row) {
    rotate_head(args.output() + row * args.width(RopeOp::kX),
                args.input<int32_t>(RopeOp::kPositions)[row / heads],
                *args.weights[RopeOp::kFrequencies], op);
  }
}

}  // namespace

void check_frequencies(const Weight& frequencies, int64_t head_size) {
  require(frequencies.matrices * frequencies.rows == 1 && 2 * frequencies.columns <= head_size,
          "frequencies ({}): expected one row of at most {}, found {} of {}", frequencies.name,
          head_size / 2, frequencies.matrices * frequencies.rows, frequencies.columns);
}

void rotate_head(float* head, int32_t position, const Tensor& frequencies, const RopeOp& op) {
  const int64_t count = frequencies.count();
  for (int64_t i = 0; i < count; ++i) {
    const float angle = static_cast<float>(position) * frequencies.as<float>()[i];
    const float cos = std::cos(angle) * op.gain;
    const float sin = std::sin(angle) * op.gain;
    float& a = head[op.pairs ? 2 * i : i];
    float& b = head[op.pairs ? 2 * i + 1 : i + count];
    const float turned = a * cos - b * sin;
    b = a * sin + b * cos;
    a = turned;
  }
}

OpDefinition define_rope() {
  return {.name = RopeOp::kName,
          .inputs = {{"x"}, {"positions", InputKind::i32}},
          .weights = {{.name = "frequencies", .optional = false}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
