#pragma once

#include "backends/cuda/attention/arguments.cuh"
#include "backends/cuda/ops/rounding.cuh"
#include "backends/cuda/rotary.cuh"
#include "formats/scalars.h"

namespace nybble::cuda::attention {

// The norm and the rotation of query and key heads. A warp takes a head, and each lane whole pairs
// of it, so a head can be rewritten in place. Constructing one reads only weights.
template <int kColumns>
class HeadTransform {
 public:
  static constexpr int kPairs = ceil_div(kColumns / 2, kWarpThreads);
  struct Head {
    float2 pairs[kPairs];
  };

  NYBBLE_DEVICE explicit HeadTransform(const Arguments& args)
      : args_(args), share_(1.0F / args.op.head_size) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      columns_[i] = columns_of_pair(args.op.rope, args.frequencies, pair(i));
      frequencies_[i] = pair(i) < args.frequencies ? args.frequency_table[pair(i)] : 0;
      const auto gains = [&](const float* gain) {
        return gain != nullptr && exists(i) ? float2{gain[columns_[i].x], gain[columns_[i].y]}
                                            : float2{1, 1};
      };
      query_gains_[i] = gains(args.query_gain);
      key_gains_[i] = gains(args.key_gain);
    }
  }

  NYBBLE_DEVICE void turn_to(int position) {
    query_factor_ = query_factor(args_.op, position);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      turns_[i] = pair(i) < args_.frequencies
                      ? Turn::at(position, frequencies_[i], args_.op.rope.gain)
                      : Turn{};
    }
  }

  // Loaded but not yet looked at, so that other work can start meanwhile.
  struct RawHead {
    Bf16 pairs[kPairs][2];
  };

  NYBBLE_DEVICE RawHead load(const Bf16* from) const {
    RawHead head{};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!exists(i)) continue;
      head.pairs[i][0] = from[columns_[i].x];
      head.pairs[i][1] = from[columns_[i].y];
    }
    return head;
  }

  NYBBLE_DEVICE static Head widen(const RawHead& raw) {
    Head head;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      head.pairs[i] = {decode_bf16(raw.pairs[i][0]), decode_bf16(raw.pairs[i][1])};
    }
    return head;
  }

  NYBBLE_DEVICE Head apply(const RawHead& raw, bool is_key) const {
    Head head = widen(raw);
    float squares = 0;
#pragma unroll
    for (const float2 x : head.pairs) squares += x.x * x.x + x.y * x.y;
    const float mean = reduce_lanes(squares, kWarpThreads, Sum{}) * share_;
    const float norm = args_.query_gain == nullptr ? 1 : rsqrtf(mean + args_.op.norm_epsilon);
    const float scale = is_key ? norm : norm * query_factor_;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 gain = is_key ? key_gains_[i] : query_gains_[i];
      float2& x = head.pairs[i];
      x = turns_[i]({x.x * scale * gain.x, x.y * scale * gain.y});
    }
    return head;
  }

  NYBBLE_DEVICE void store(const Head& head, Bf16* to) const {
    store_as(head, to, [](float x) { return encode_bf16(x); });
  }
  NYBBLE_DEVICE void store_codes(const Head& head, float scale, uint8_t* to) const {
    store_as(head, to, [&](float x) { return encode_e4m3(x / scale); });
  }

  // What reading those codes back gives, before their scale.
  NYBBLE_DEVICE void store_as_cached_codes(const Head& head, float scale, Bf16* to) const {
    store_as(head, to,
             [&](float x) { return encode_bf16(nearest_value<Element::e4m3>(x / scale)); });
  }

 private:
  template <class Code, class Encode>
  NYBBLE_DEVICE void store_as(const Head& head, Code* to, Encode encode) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (!exists(i)) continue;
      to[columns_[i].x] = encode(head.pairs[i].x);
      to[columns_[i].y] = encode(head.pairs[i].y);
    }
  }

  NYBBLE_DEVICE static int pair(int i) { return i * kWarpThreads + lane_index(); }
  NYBBLE_DEVICE bool exists(int i) const { return 2 * pair(i) < args_.op.head_size; }

  const Arguments& args_;
  float share_;  // Of one element in a mean over the head.
  int2 columns_[kPairs];
  float frequencies_[kPairs];
  float2 query_gains_[kPairs];
  float2 key_gains_[kPairs];
  Turn turns_[kPairs];
  float query_factor_;
};

}  // namespace nybble::cuda::attention
