#include "graph/ops/collectives.h"

#include <algorithm>

#include "core/error.h"
#include "graph/ops/definitions.h"

namespace nybble {
namespace {

constexpr int64_t kMostColumns = int64_t{1} << 30;

std::vector<ValueType> infer_gather(const Signature& node) {
  const auto op = node.as<AllGatherOp>();
  require(op.rank >= 0 && op.rank < op.ranks, "rank: expected 0 to {}, found {}", op.ranks - 1,
          op.rank);
  require(op.columns >= op.ranks && op.columns <= kMostColumns,
          "columns: expected {} to {}, found {}", op.ranks, kMostColumns, op.columns);
  const Dim rows = node.shape(0, 2)[0];
  node.expect_shape(0, {rows, {op.width(op.rank)}});
  return {{DType::f32, {rows, {op.columns}}}};
}

void gather_alone(const ReferenceArgs& args) {
  const auto op = args.node.as<AllGatherOp>();
  std::fill_n(args.output(), args.outputs[0].count(), 0.0F);
  for (int64_t row = 0; row < args.rows(0); ++row) {
    std::copy_n(args.input(0) + row * args.width(0), args.width(0),
                args.output() + row * op.columns + op.start(op.rank));
  }
}

}  // namespace

OpDefinition define_all_reduce() {
  return {.name = AllReduceOp::kName,
          .inputs = {{"x"}},
          .infer = [](const Signature& node) { return std::vector{node.input(0)}; },
          .reference =
              [](const ReferenceArgs& args) {
                std::copy_n(args.input(0), args.outputs[0].count(), args.output());
              }};
}

OpDefinition define_all_gather() {
  return {.name = AllGatherOp::kName,
          .inputs = {{"x", InputKind::f32}},
          .infer = infer_gather,
          .reference = gather_alone};
}

}  // namespace nybble
