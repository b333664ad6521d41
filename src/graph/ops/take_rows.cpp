#include "graph/ops/take_rows.h"

#include <algorithm>

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  return {{node.input(TakeRowsOp::kX).dtype,
           {node.shape(TakeRowsOp::kRows, 1)[0], node.shape(TakeRowsOp::kX, 2)[1]}}};
}

void reference(const ReferenceArgs& args) {
  gather_rows(*args.inputs[TakeRowsOp::kX], *args.inputs[TakeRowsOp::kRows], args.output());
}

}  // namespace

void gather_rows(const Tensor& table, const Tensor& rows, float* output, int64_t first_row) {
  const int64_t width = table.shape.back();
  for (const int32_t id : std::span(rows.as<int32_t>(), rows.count())) {
    const int64_t row = id - first_row;
    output = row >= 0 && row * width < table.count()
                 ? std::copy_n(table.as<float>() + row * width, width, output)
                 : std::fill_n(output, width, 0.0F);
  }
}

OpDefinition define_take_rows() {
  return {.name = TakeRowsOp::kName,
          .inputs = {{"x", InputKind::precise}, {"rows", InputKind::i32}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
