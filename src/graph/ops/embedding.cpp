#include "graph/ops/embedding.h"

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const Weight& table = *node.weight(EmbeddingOp::kTable);
  node.expect_matrices(EmbeddingOp::kTable, {1, table.rows, table.columns});
  ValueType output{node.as<EmbeddingOp>().dtype, node.input(EmbeddingOp::kIds).shape};
  require(is_float(output.dtype), "can only give a float type");
  require(node.as<EmbeddingOp>().first_id >= 0, "first_id: expected at least 0");
  output.shape.push_back({table.columns});
  return {output};
}

void reference(const ReferenceArgs& args) {
  gather_rows(*args.weights[EmbeddingOp::kTable], *args.inputs[EmbeddingOp::kIds], args.output(),
              args.node.as<EmbeddingOp>().first_id);
}

}  // namespace

OpDefinition define_embedding() {
  return {.name = EmbeddingOp::kName,
          .inputs = {{"ids", InputKind::i32}},
          .weights = {{.name = "table", .optional = false}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
