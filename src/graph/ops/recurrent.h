#pragma once

#include <cstdint>

namespace nybble {

constexpr int kConvolutionTaps = 4;
constexpr int kHistoryRows = kConvolutionTaps - 1;
constexpr float kKeyLengthEpsilon = 1e-6F;

// All that lies between the projections of a Mamba-2 or Gated DeltaNet layer, over a ragged batch,
// with a slot of f32 state for each sequence.
//
//   x              [T, ...]: the gate z [heads * value_size], the channels, then the rates
//   rates          f32 [T, ...], optional: the rates, which x then lacks
//   row_sequences  i32 [T] and spans i32 [S, 2], as for AttentionOp; padding gives zeros
//   slots          i32 [S, 2]: the slot that each sequence reads (-1: zeros) and the one it writes
//   output         [T, heads * value_size]
//
// The two slots may be the same. Several sequences may read one slot, but no other sequence may use
// a slot that is written. So a snapshot is a slot that is no longer written, and nothing is copied.
// A sequence without rows touches no slot.
//
// The channels pass a causal depthwise convolution, whose last tap meets the current row, and SiLU.
// They hold a value v for each head, and a query q and a key k for each group of neighbouring
// heads. A head's rates give dt = softplus(a + step bias) and decay = exp(-exp(log rate) dt), and
// its state S is [value_size, key_size].
//
//              mamba2                         gated_delta
//   channels   v, k, q                        q, k, v
//   rates      a [heads]                      b [heads], a [heads]
//   first                                     q and k get length 1, then q /= sqrt(key_size)
//   update     S = decay S + dt v k^T         S = decay S + sigmoid(b) (v - decay S k) k^T
//   read       y = S q + skip v               y = S q
//   output     RmsNormOp(y SiLU(z)) by group  RmsNormOp(y) SiLU(z) by head
//   gain       [heads * value_size]           [value_size]
//
// The filters are [channels, taps] and their optional bias is [channels]. A slot holds the states
// and the last kHistoryRows rows of the channels, arranged as the back end likes.
struct RecurrentOp {
  static constexpr const char* kName = "recurrent";
  enum Input : uint8_t { kX, kRates, kRowSequences, kSpans, kSlots };
  enum WeightSlot : uint8_t { kFilters, kFilterBias, kStepBias, kLogRate, kSkip, kGain };
  enum class Rule : uint8_t { mamba2, gated_delta };

  Rule rule = Rule::mamba2;
  int32_t heads = 0;
  int32_t groups = 0;
  int32_t key_size = 0;
  int32_t value_size = 0;
  float norm_epsilon = 1e-6F;

  constexpr bool is_delta() const { return rule == Rule::gated_delta; }
  constexpr int32_t group_heads() const { return heads / groups; }
  constexpr int32_t values() const { return heads * value_size; }
  constexpr int32_t keys() const { return groups * key_size; }
  constexpr int32_t channels() const { return values() + 2 * keys(); }
  constexpr int32_t rates() const { return is_delta() ? 2 * heads : heads; }
  // The values that are normalised together, and the length of the gain.
  constexpr int32_t norm_size() const { return (is_delta() ? 1 : group_heads()) * value_size; }
  constexpr int32_t gain_size() const { return is_delta() ? value_size : values(); }

  // Where each part starts among the channels.
  constexpr int32_t first_query() const { return is_delta() ? 0 : values() + keys(); }
  constexpr int32_t first_key() const { return is_delta() ? keys() : values(); }
  constexpr int32_t first_value() const { return is_delta() ? 2 * keys() : 0; }

  // Of one slot, in f32 values. Slots stay aligned to 16 bytes.
  constexpr int64_t state_count() const { return int64_t{values()} * key_size; }
  constexpr int64_t slot_count() const {
    return (state_count() + int64_t{kHistoryRows} * channels() + 3) / 4 * 4;
  }

  void visit(auto&& field) {
    field("rule", rule);
    field("heads", heads);
    field("groups", groups);
    field("key_size", key_size);
    field("value_size", value_size);
    field("norm_epsilon", norm_epsilon);
  }
};

}  // namespace nybble
