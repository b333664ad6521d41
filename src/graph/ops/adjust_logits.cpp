#include "graph/ops/adjust_logits.h"

#include <algorithm>
#include <span>

#include "graph/ops/definitions.h"

namespace nybble {
namespace {

std::vector<ValueType> infer(const Signature& node) {
  const Dim rows = node.shape(AdjustLogitsOp::kLogits, 2)[0];
  const Dim edits = node.shape(AdjustLogitsOp::kEdits, 2)[0];
  const Dim masks = node.shape(AdjustLogitsOp::kMasks, 2)[0];
  const int64_t vocabulary = node.width(AdjustLogitsOp::kLogits);
  node.expect_shape(AdjustLogitsOp::kSettings, {rows, {sizeof(AdjustSettings) / 4}});
  node.expect_shape(AdjustLogitsOp::kNewest, {rows});
  node.expect_shape(AdjustLogitsOp::kEdits, {edits, {sizeof(LogitEdit) / 4}});
  node.expect_shape(AdjustLogitsOp::kMasks, {masks, {mask_words(vocabulary)}});
  return {{DType::f32, {rows, {vocabulary}}}};
}

// Spells out every token's edit, and shares no arithmetic with the kernels.
void reference(const ReferenceArgs& args) {
  const int64_t vocabulary = args.width(AdjustLogitsOp::kLogits);
  for (int64_t row = 0; row < args.rows(AdjustLogitsOp::kLogits); ++row) {
    const AdjustSettings& settings = args.input<AdjustSettings>(AdjustLogitsOp::kSettings)[row];
    const auto [repetition, presence, frequency] = settings.penalties;
    std::vector<LogitEdit> edits(vocabulary);
    for (const LogitEdit& edit : std::span(
             args.input<LogitEdit>(AdjustLogitsOp::kEdits) + settings.first_edit, settings.edits)) {
      edits[edit.token] = edit;
    }
    for (int64_t token = 0; token < vocabulary; ++token) {
      int32_t uses = edits[token].uses;
      if (token == args.input<int32_t>(AdjustLogitsOp::kNewest)[row]) uses = std::max(uses, 0) + 1;
      float logit = args.input(AdjustLogitsOp::kLogits)[row * vocabulary + token];
      logit += edits[token].bias;
      if (uses >= 0) logit *= logit > 0 ? 1 / repetition : repetition;
      if (uses > 0) logit = logit - presence - frequency * static_cast<float>(uses);
      if (settings.mask >= 0) {
        const uint32_t word = args.input<uint32_t>(
            AdjustLogitsOp::kMasks)[settings.mask * mask_words(vocabulary) + token / 32];
        if ((word & 1U << token % 32) == 0) logit -= INFINITY;
      }
      args.output()[row * vocabulary + token] = logit;
    }
  }
}

}  // namespace

OpDefinition define_adjust_logits() {
  return {.name = AdjustLogitsOp::kName,
          .inputs = {{"logits", InputKind::f32},
                     {"settings", InputKind::i32},
                     {"newest", InputKind::i32},
                     {"edits", InputKind::i32},
                     {"masks", InputKind::i32}},
          .infer = infer,
          .reference = reference};
}

}  // namespace nybble
