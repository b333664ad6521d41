#pragma once

#include <cmath>
#include <cstdint>

namespace nybble {

struct Penalties {
  float repetition = 1;  // Divides a positive logit of a token that was seen, multiplies another.
  float presence = 0;    // Taken once from a token of the answer.
  float frequency = 0;   // Taken for each of its uses.

  bool operator==(const Penalties&) const = default;
};

struct LogitEdit {
  int32_t token = 0;
  int32_t uses = -1;  // In the answer. 0: only the prompt has the token. -1: neither has.
  float bias = 0;

  constexpr void use() { uses = uses < 0 ? 1 : uses + 1; }

  constexpr float apply(float logit, const Penalties& penalties) const {
    logit += bias;
    if (uses >= 0) logit = logit > 0 ? logit / penalties.repetition : logit * penalties.repetition;
    if (uses > 0) logit -= penalties.presence + penalties.frequency * static_cast<float>(uses);
    return logit;
  }
};

// One row of AdjustLogitsOp's settings.
struct AdjustSettings {
  Penalties penalties;
  int32_t first_edit = 0;
  int32_t edits = 0;  // Of different tokens.
  int32_t mask = -1;  // -1 allows all.
};

constexpr int64_t mask_words(int64_t vocabulary) { return (vocabulary + 31) / 32; }

// Biases, penalises and masks logits. It has no state: each row lists the tokens that it changes.
//
//   logits    f32 [R, V]
//   settings  i32 [R, 6]: the bits of an AdjustSettings for each row
//   newest    i32 [R]: a token that has one use more than its edit says, or than none if it has no
//             edit; outside the vocabulary for no token
//   edits     i32 [E, 3]: the bits of LogitEdits
//   masks     i32 [M, ceil(V / 32)]: token t is allowed if bit t % 32 of word t / 32 is set
//   output    f32 [R, V]
//
// A token that is not allowed has infinity taken from its logit, so NaN stays NaN.
struct AdjustLogitsOp {
  static constexpr const char* kName = "adjust_logits";
  enum Input : uint8_t { kLogits, kSettings, kNewest, kEdits, kMasks };

  void visit(auto&& /*field*/) {}
};

// AdjustLogitsOp's arrays, for the kernels of all back ends.
struct AdjustArrays {
  int64_t vocabulary;
  const float* logits;
  const AdjustSettings* settings;
  const int32_t* newest;
  const LogitEdit* edits;
  const uint32_t* masks;
  float* output;

  // Writes a token's logit as `edit` has it. A token with no edit has the default one.
  constexpr void write(int64_t row, const AdjustSettings& its, LogitEdit edit) const {
    const int32_t token = edit.token;
    if (token == newest[row]) edit.use();
    float logit = edit.apply(logits[row * vocabulary + token], its.penalties);
    if (its.mask >= 0 &&
        (masks[its.mask * mask_words(vocabulary) + token / 32] >> token % 32 & 1) == 0) {
      logit -= INFINITY;
    }
    output[row * vocabulary + token] = logit;
  }

  template <class LaunchArgs>
  static AdjustArrays of(int64_t vocabulary, const LaunchArgs& args) {
    return {vocabulary,
            static_cast<const float*>(args.inputs[AdjustLogitsOp::kLogits]),
            static_cast<const AdjustSettings*>(args.inputs[AdjustLogitsOp::kSettings]),
            static_cast<const int32_t*>(args.inputs[AdjustLogitsOp::kNewest]),
            static_cast<const LogitEdit*>(args.inputs[AdjustLogitsOp::kEdits]),
            static_cast<const uint32_t*>(args.inputs[AdjustLogitsOp::kMasks]),
            static_cast<float*>(args.outputs[0])};
  }
};

}  // namespace nybble
