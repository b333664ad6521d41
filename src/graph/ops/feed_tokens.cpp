#include "graph/ops/feed_tokens.h"

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  node.shape(FeedTokensOp::kSampled, 1);
  return {{DType::i32, node.shape(FeedTokensOp::kIds, 1)}};
}

void reference(const ReferenceArgs& args) {
  const auto* ids = args.input<int32_t>(FeedTokensOp::kIds);
  const auto* sampled = args.input<int32_t>(FeedTokensOp::kSampled);
  for (int64_t i = 0; i < args.width(FeedTokensOp::kIds); ++i) {
    args.output<int32_t>()[i] = ids[i] < 0 ? sampled[-ids[i] - 1] : ids[i];
  }
}

}  // namespace

OpDefinition define_feed_tokens() {
  return {.name = FeedTokensOp::kName,
          .inputs = {{"ids", InputKind::i32}, {"sampled", InputKind::i32}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
