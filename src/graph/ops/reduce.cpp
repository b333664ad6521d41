#include "graph/ops/reduce.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const auto op = node.as<ReduceOp>();
  require(op.reduction <= Reduction::cumulative_sum, "unknown reduction {}",
          static_cast<int>(op.reduction));
  ValueType result{DType::f32, node.input(0).shape};
  if (result.shape.empty()) node.refuse(0, "at least one axis");
  if (!op.gives_row()) result.shape.back() = {1};
  return {result};
}

void reference(const ReferenceArgs& args) {
  const auto op = args.node.as<ReduceOp>();
  const int64_t width = args.width(0);
  const int64_t step = op.gives_row() ? width : 1;
  for (int64_t row = 0; row * step < args.outputs[0].count(); ++row) {
    const std::span x(args.input(0) + row * width, width);
    float* y = args.output() + row * step;
    double sum = 0;
    switch (op.reduction) {
      case Reduction::sum:
      case Reduction::mean:
        sum = std::accumulate(x.begin(), x.end(), 0.0);
        *y = static_cast<float>(op.reduction == Reduction::sum ? sum : sum / width);
        break;
      case Reduction::max:
        *y = x.empty() ? -INFINITY : x[index_of_largest(x)];
        break;
      case Reduction::argmax:
        *y = static_cast<float>(index_of_largest(x));
        break;
      case Reduction::softmax:
        std::ranges::copy(x, y);
        softmax_row({y, x.size()});
        break;
      case Reduction::cumulative_sum:
        for (const float value : x) *y++ = static_cast<float>(sum += value);
    }
  }
}

}  // namespace

int64_t index_of_largest(std::span<const float> x) {
  const auto less = [](float a, float b) { return !std::isnan(a) && (std::isnan(b) || a < b); };
  return std::ranges::max_element(x, less) - x.begin();
}

void softmax_row(std::span<float> x) {
  const float largest = x[index_of_largest(x)];
  double total = 0;
  for (float& value : x) total += value = std::exp(value - largest);
  for (float& value : x) value = static_cast<float>(value / total);
}

OpDefinition define_reduce() {
  return {.name = ReduceOp::kName,
          .inputs = {{"x", InputKind::precise}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
